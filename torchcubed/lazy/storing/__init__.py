"""Writing to Zarr, and keeping a result for later."""

from torchcubed.lazy.storing.saving import to_zarr

__all__ = ["to_zarr"]
