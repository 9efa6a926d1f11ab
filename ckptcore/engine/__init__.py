"""Moves bytes. It knows recipes and layouts, and no format or model."""
