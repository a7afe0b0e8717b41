"""Private. From a trained PyTorch model to its posterior and its loss matrix."""
