"""One `torch.save` file of DTensors per rank, as verl saves them."""
