"""Plain `torch.save` files."""
