"""config.json: its keys and their types, `--set`, and the spellings that loaders need."""
