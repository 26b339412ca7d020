"""The change to zarr: inside a task, an array that xarray has wrapped is read directly."""

import zarr

from torchcubed.hooks.replacing import replace_method
from torchcubed.runtime.task import direct_reads


def install() -> None:
    replace_method(zarr.Array, "__getitem__", direct_reads.getitem)
