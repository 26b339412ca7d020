"""PyTorch as the backend of Cubed."""
