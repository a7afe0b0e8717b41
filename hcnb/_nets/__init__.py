"""Private. From a PyTorch model to its loss matrix."""
