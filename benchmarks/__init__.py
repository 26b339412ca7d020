"""What torchcubed costs in time and memory, beside its peers: `python -m benchmarks --help`."""
