"""Reading and writing Zarr chunks, and keeping them in memory between steps."""
