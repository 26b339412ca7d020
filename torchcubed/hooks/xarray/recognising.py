"""Telling torchcubed's lazy arrays from whatever else xarray holds, without loading anything."""

from collections.abc import Iterator
from typing import Any

import xarray as xr
from cubed.core.array import CoreArray
from xarray.namedarray.core import NamedArray

from torchcubed.plan.options import options_of


def is_ours(data: Any) -> bool:
    """Whether it is a lazy array of a torchcubed Spec."""
    return isinstance(data, CoreArray) and options_of(data.spec) is not None


def holds_ours(*objects: Any) -> bool:
    """Whether any of these arrays, xarray objects or lists of them is or holds such an array."""
    return any(map(is_ours, arrays_in(objects)))


def spec_in(*objects: Any) -> Any:
    """The Spec of the first of torchcubed's arrays among them, or None."""
    return next((data.spec for data in arrays_in(objects) if is_ours(data)), None)


def arrays_in(held: Any) -> Iterator[Any]:
    if isinstance(held, list | tuple):
        for each in held:
            yield from arrays_in(each)
    elif isinstance(held, xr.DataTree):
        yield from arrays_in([node.to_dataset(inherit=False) for node in held.subtree])
    elif isinstance(held, xr.Dataset):
        yield from arrays_in(list(held.variables.values()))
    elif isinstance(held, xr.DataArray):
        yield from arrays_in([held.variable, *held.coords.variables.values()])
    else:
        yield held._data if isinstance(held, NamedArray) else held
