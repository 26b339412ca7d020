"""For users of PyTorch: models over lazy arrays, and lazy arrays as training data."""
