"""Giving other chunks to an array whose source is not cut into any, which needs no copy."""

import copy
import operator

import numpy as np

from torchcubed.chunks.netcdf.arrays import FileArray
from torchcubed.chunks.netcdf.unpacking import UnpackedVariable
from torchcubed.compat.functions import cubed_name, loaded_array
from torchcubed.compat.internals import (
    VirtualArray,
    cubed_from_array,
    plan_of,
    source_array,
    storage_of,
)
from torchcubed.lazy.build import Lazy, Shape, fitted_chunks
from torchcubed.lazy.operands import likely_itemsize, shrunk
from torchcubed.lazy.source_copies import CopyOnDisk

# An array that is stored without chunks is worth reading in runs of at least so many bytes.
_SHORTEST_READ = 32 << 10


def rewrapped(x: Lazy, chunks: Shape, any_source: bool) -> Lazy | None:
    """The source of `x` in other chunks, if it is constant, in memory, or may be `any_source`."""
    spec = x.spec
    if isinstance(storage_of(x), VirtualArray):
        target = copy.copy(storage_of(x))
        target.chunks = chunks
        return source_array("rechunk", target, spec)
    if cubed_name(getattr(plan_of(x), "function", None)) != "_from_array":
        return None
    function = plan_of(x).operation["pipeline"].config.function
    source = loaded_array(function)
    if not (any_source or isinstance(source, np.ndarray | CopyOnDisk) or _suits(source, chunks)):
        return None
    return cubed_from_array(source, chunks, asarray=function.keywords["asarray"], spec=spec)


def _suits(source: object, chunks: Shape) -> bool:
    """Whether the source is in a netCDF or HDF5 file, and these chunks cut none of its own."""
    if not isinstance(source, FileArray | UnpackedVariable):
        return False
    stored = source.chunks or shrunk(source.shape, _SHORTEST_READ // likely_itemsize(source.dtype))
    return all(map(operator.ge, chunks, fitted_chunks(stored, source.shape)))
