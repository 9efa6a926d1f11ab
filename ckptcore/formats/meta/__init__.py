"""Meta's Llama checkpoints, and those of LLaMA2-Accessory."""
