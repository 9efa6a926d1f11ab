"""Step 8: `--quantize` writes linear layers in a scheme, so that a fine-tune survives it."""
