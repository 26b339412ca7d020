"""Checking the arguments of `map_batches`, `map_tiles` and `ArrayDataset`."""

import os
import sys
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
import zarr

from torchcubed.compat.internals import CoreArray, cubed_from_array
from torchcubed.devices.dtypes import torch_holds
from torchcubed.lazy.build import Lazy, Shape
from torchcubed.lazy.operands import as_lazy, spec_of
from torchcubed.lazy.recipes import snapshot
from torchcubed.models.batches import Batched
from torchcubed.models.function import tensor_function
from torchcubed.models.results import Path


def batched_function(
    verb: str, f: Any, batch_size: int | None, autocast: Any
) -> tuple[Batched, int | None]:
    """The function, and the batch size that was given here or to `tensor_function`."""
    if not callable(f) or isinstance(f, type):
        raise TypeError(f"{verb} takes a function or an nn.Module instance first, not {f!r}")
    dtype = getattr(torch, autocast, None) if isinstance(autocast, str) else autocast
    if autocast is not None and dtype is not torch.bfloat16 and dtype is not torch.float16:
        raise TypeError(f"autocast={autocast!r} must be torch.bfloat16, torch.float16 or None")
    function = tensor_function(f, batch_size)
    return Batched(verb, function, dtype), function.batch_size


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}={value!r} must be an integer")
    if value < least:
        raise ValueError(f"{name}={value} must be at least {least}")
    return int(value)


def lengths(name: str, value: Any, least: int, count: int | None = None) -> tuple[int, ...]:
    """A length for each of `count` axes, for which one number stands too, or for any number."""
    if not np.ndim(value):
        if count is None:
            raise TypeError(
                f"{name}={value!r} must have a length for each of its axes, as {(value, value)} has"
            )
        value = (value,) * count
    if len(value) != (count or max(len(value), 1)):
        raise ValueError(f"{name}={value!r} must have {count or 'one or more'} lengths")
    return tuple(whole_number(name, each, least) for each in value)


def is_text(x: Any) -> bool:
    """Whether its elements reach the user as Python's objects."""
    return x.dtype.kind in "OSTU"


def lazy_arrays(name: str, arrays: Sequence[Any]) -> list[Lazy]:
    """Arrays with equally many rows, each of which a tensor or a list can hold."""
    lazies = as_lazy_arrays(name, arrays)
    if len({x.shape[:1] for x in lazies}) > 1 or not lazies[0].ndim:
        raise ValueError(
            f"{name} needs arrays with equally many rows along their first axes, and was given "
            f"the shapes {', '.join(str(x.shape) for x in lazies)}"
        )
    check_aligned(name, arrays)
    return lazies


def as_lazy_arrays(name: str, arrays: Sequence[Any]) -> list[Lazy]:
    """Arrays of one Spec and any shapes, whose elements a tensor or a list can hold."""
    if not arrays:
        raise TypeError(f"{name} needs at least one array")
    data = [_data_of(name, each) for each in arrays]
    spec = spec_of(*data)
    stored = [cubed_from_array(x, x.chunks, spec=spec) if _is_zarr(x) else x for x in data]
    lazies = [snapshot(as_lazy(x, spec)) for x in stored]
    for x in lazies:
        if not (torch_holds(x.dtype) or is_text(x)):
            raise TypeError(
                f"{name} was given an array of {x.dtype}, which no tensor can hold: convert it "
                "with astype"
            )
    return lazies


def _is_zarr(x: Any) -> bool:
    return isinstance(x, zarr.Array)


def _holds_chunked_arrays(x: Any) -> bool:
    if isinstance(x, list | tuple | dict):
        return any(map(_holds_chunked_arrays, x.values() if isinstance(x, dict) else x))
    return hasattr(x, "chunks")


def _data_of(name: str, x: Any) -> Any:
    """Refuses what would have to be loaded whole, or would lose its mask."""
    if isinstance(x, str | os.PathLike):
        raise TypeError(f"{name} takes arrays, not the path {x!r}: open it with cubed.from_zarr")
    if isinstance(x, list | tuple | dict) and _holds_chunked_arrays(x):
        raise TypeError(
            f"{name} was given a {type(x).__name__} of chunked arrays. Pass each as an argument "
            "of its own, or join them with stack"
        )
    if np.ma.is_masked(x):
        raise TypeError(f"{name} was given a masked array, and tensors have no mask: use filled()")
    if is_labelled(x):
        is_unread = x.chunks is None and not x.variable._in_memory
        x = x if is_unread else x.data
    if isinstance(x, CoreArray) or _is_zarr(x) or not hasattr(x, "chunks"):
        return x
    raise TypeError(
        f"{name} takes Cubed's arrays, DataArrays of them, and arrays in memory, not this "
        f"{type(x).__name__} of {type(x).__module__.partition('.')[0]}. Use cubed.from_array, one "
        "variable of a Dataset, or chunks={} with chunked_array_type='cubed'"
    )


# DataArrays in and out, with the coordinates that still apply. It imports no xarray.


# For each axis of a result, the axis of the input that it stands for, or None for a new one.
Origins = Sequence[int | None]


def is_labelled(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("xarray"), "DataArray", ()))


def check_aligned(name: str, arrays: Sequence[Any]) -> None:
    """Rows are paired by position, so they must have the same labels."""
    found = [x for x in arrays if is_labelled(x)]
    dims = list(dict.fromkeys(x.dims[0] for x in found))
    if len(dims) > 1:
        raise ValueError(f"{name} needs the same first dimension in each array, not {dims}")
    indexes = [x.indexes[dims[0]] for x in found if dims[0] in x.indexes]
    if not all(indexes[0].equals(each) for each in indexes[1:]):
        raise ValueError(
            f"{name} was given arrays with different labels along {dims[0]!r}: use xarray.align"
        )


def origins_by_length(given: Shape, made: Shape) -> Origins:
    """The first axis stays, and so do those whose place and length do."""
    if len(given) == len(made):
        return [axis if n == given[axis] else None for axis, n in enumerate(made)]
    shared, origins = min(len(given), len(made)) - 1, list[int | None]([0] + [None] * len(made[1:]))
    # One equal length may be chance, as for ten classes of an image that is ten pixels wide.
    if shared > 1 and given[-shared:] == made[-shared:]:
        origins[-shared:] = range(len(given) - shared, len(given))
    return origins


def labelled(y: Lazy, arrays: Sequence[Any], origins: Origins, path: Path, new_dim: str) -> Any:
    """A DataArray if one of `arrays` is. `origins` are axes of the first such."""
    found = [x for x in arrays if is_labelled(x)]
    if not found:
        return y
    first, dims = found[0], []
    for axis, origin in enumerate(origins):
        dim = new_dim.format(axis) if origin is None else first.dims[origin]
        while origin is None and (dim in first.dims or dim in first.coords):
            dim += "_"
        dims.append(dim)
    result = type(first)(y, dims=dims)
    result.name = path[-1] if path and isinstance(path[-1], str) else None
    for x in reversed(found):
        kept = set(dims) if x is first else {dims[0]}
        gone = [name for name, each in x.coords.items() if not kept.issuperset(each.dims)]
        result = result.assign_coords(x.drop_vars(gone).coords)
    return result
