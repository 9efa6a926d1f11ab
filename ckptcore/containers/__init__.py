"""The file formats that checkpoints are made of: safetensors, torch's zip, and pickle."""
