"""What the functions of this package do alike with their operand, its axes and its dtype."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.operands import Axis, axes_of
from torchcubed.compat.internals import cubed_compute
from torchcubed.devices.quiet import ignoring_warnings
from torchcubed.lazy.blockwise import blockwise
from torchcubed.lazy.build import Lazy, chunk_shape
from torchcubed.lazy.operands import on_host
from torchcubed.plan.declared import CHEAP


def reduced_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """Sorted and non-negative. NumPy lets a reduction name the first or last axis of a scalar."""
    return () if not ndim and axis in (0, -1) else axes_of(axis, ndim)


def other_axes(axes: Sequence[int], ndim: int) -> list[int]:
    return [axis for axis in range(ndim) if axis not in axes]


def numpys_answer(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A call on tiny stand-ins, for its dtype and its errors. Its warnings are about nothing."""
    with ignoring_warnings(), np.errstate(all="ignore"):
        return function(*args, **kwargs)


def fan_in(split_every: int | Mapping[int, int] | None) -> int | None:
    """Cubed and Dask also take a number for each axis."""
    return math.prod(split_every.values()) if isinstance(split_every, Mapping) else split_every


def with_axes_kept(label: str, result: Lazy, axes: Sequence[int], leading: int = 0) -> Lazy:
    """Put reduced axes back with length one. They are counted after the `leading` axes."""
    if not axes:
        return result
    new, ndim = tuple(axis + leading for axis in axes), result.ndim + len(axes)
    return blockwise(
        label,
        partial(np.expand_dims, axis=new),
        range(ndim),
        (result, other_axes(new, ndim)),
        dtype=result.dtype,
        new_axes=dict.fromkeys(new, 1),
        traits=CHEAP,
        lanes=other_axes(new, ndim),
    )


def chunk_size(x: Lazy) -> int:
    return math.prod(chunk_shape(x))


def computed_now(*arrays: Lazy) -> list[np.ndarray]:
    """Small results on which the shape of another depends."""
    return [np.asarray(on_host(each)) for each in cubed_compute(*arrays)]
