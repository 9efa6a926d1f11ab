"""PEFT's LoRA adapters: told from their base, and folded into it as `merge_and_unload` does."""
