"""Arrays that can be built again in other chunks, for less than a copy of them would cost."""

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from torchcubed.chunks.netcdf.arrays import FileArray
from torchcubed.chunks.netcdf.unpacking import UnpackedVariable
from torchcubed.compat.functions import cubed_name, loaded_array
from torchcubed.compat.internals import (
    CoreArray,
    VirtualArray,
    cubed_from_array,
    plan_of,
    source_array,
    storage_of,
)
from torchcubed.lazy.build import Lazy, Shape, fitted_chunks
from torchcubed.lazy.operands import likely_itemsize, shrunk
from torchcubed.lazy.source_copies import CopyOnDisk
from torchcubed.lazy.write_through import snapshot as snapshot

# Given chunk lengths, it builds the same values in them, or gives None if a copy is better.
Rebuild = Callable[[Shape], Lazy | None]
# Rebuilding an array may rebuild its source, and so on. A long chain would be built over and over.
_DEEPEST = 8


class _Recipe(NamedTuple):
    rebuild: Rebuild
    depth: int


# By the array's storage, because item assignment gives the array object other values.
_RECIPES: WeakKeyDictionary[Any, _Recipe] = WeakKeyDictionary()


def with_recipe(x: Lazy, rebuild: Rebuild, *sources: Lazy) -> Lazy:
    """Record how to rebuild `x`. `sources` are the snapshots that `rebuild` may rechunk."""
    depth = 1 + max(map(_depth, sources), default=0)
    if depth <= _DEEPEST:
        _RECIPES[storage_of(x)] = _Recipe(rebuild, depth)
    return x


def has_recipe(x: Any) -> bool:
    return isinstance(x, CoreArray) and _depth(x) > 0


def rebuilt(x: Lazy, chunks: Shape) -> Lazy | None:
    return _RECIPES[storage_of(x)].rebuild(chunks) if has_recipe(x) else None


def _depth(x: Lazy) -> int:
    # Zarr's arrays cannot be hashed, and have no recipe.
    storage = storage_of(x)
    recipe = _RECIPES.get(storage) if type(storage).__hash__ is object.__hash__ else None
    return recipe.depth if recipe else 0


# Giving other chunks to an array whose source is not cut into any, which needs no copy.


# An array that is stored without chunks is worth reading in runs of at least so many bytes.
_SHORTEST_READ = 32 << 10


def source_in_chunks(x: Lazy, chunks: Shape, any_source: bool) -> Lazy | None:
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
