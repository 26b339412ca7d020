"""Writing to Zarr, and keeping a result for later."""

__all__: list[str] = []
