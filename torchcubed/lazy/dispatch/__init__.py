"""Sending NumPy's and torch's calls on a lazy array to the functions of `torchcubed.lazy`."""
