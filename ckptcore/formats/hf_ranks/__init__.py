"""One safetensors file per rank, as torch's `HuggingFaceStorageWriter` saves them."""
