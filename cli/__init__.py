"""The `ckptflow` command: arguments in, progress and messages out."""
