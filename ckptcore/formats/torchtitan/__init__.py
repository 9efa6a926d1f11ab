"""torchtitan's names and fixed settings. Its files are a plain DCP."""
