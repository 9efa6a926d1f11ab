"""DeepSpeed's ZeRO checkpoints, also under AutoTP, and their universal form."""
