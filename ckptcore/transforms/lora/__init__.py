"""LoRA adapters: finds them, and folds them into their base as `merge_and_unload` does."""
