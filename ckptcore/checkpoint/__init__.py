"""A checkpoint as named tensors, and the model among them."""
