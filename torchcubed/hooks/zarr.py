"""The change to zarr: inside a task, an array that xarray has wrapped is read directly."""

import zarr

from torchcubed.hooks.replacing import replace_method
from torchcubed.runtime.task import storage


def install() -> None:
    replace_method(zarr.Array, "__getitem__", storage.direct_getitem)
