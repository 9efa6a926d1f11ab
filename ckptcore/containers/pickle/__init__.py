"""Pickles as data: read and written without running anything that they name."""
