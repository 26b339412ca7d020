"""Writing to Zarr, and keeping a result for later."""

from torchcubed.lazy.storing.saving import to_zarr
from torchcubed.lazy.storing.transactions import finish_write

__all__ = ["finish_write", "to_zarr"]
