"""Lazy arrays as Dask's collections, and Dask's arrays as sources. Dask is imported on demand."""
