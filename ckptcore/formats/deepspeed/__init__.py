"""DeepSpeed's ZeRO checkpoints, also under AutoTP."""
