"""What goes with a published model: its card, its public manifest, and its entry in a registry."""
