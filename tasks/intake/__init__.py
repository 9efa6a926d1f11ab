"""Which checkpoints the service takes: its roots, what is finished, what has failed."""
