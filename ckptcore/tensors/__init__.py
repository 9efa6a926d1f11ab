"""A tensor is a recipe with one operation: read this box into this buffer."""
