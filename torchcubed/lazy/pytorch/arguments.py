"""Checking the arguments of `map_batches`, `map_tiles` and `ArrayDataset`."""

import os
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
import zarr

from torchcubed.compat.internals import CoreArray, cubed_from_array
from torchcubed.devices.dtypes import torch_holds
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import as_lazy, spec_of
from torchcubed.lazy.pytorch.labels import check_aligned, is_labelled
from torchcubed.lazy.recipes import snapshot
from torchcubed.models.batches import Batched
from torchcubed.models.function import tensor_function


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
