"""The engine moves bytes. It knows recipes and layouts, but no format and no model."""
