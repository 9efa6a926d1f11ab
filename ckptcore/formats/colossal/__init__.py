"""ColossalAI's `global_meta.bin` checkpoints."""
