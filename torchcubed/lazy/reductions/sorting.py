"""Sorting along an axis of any length."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from torchcubed.lazy import shapes
from torchcubed.lazy.blockwise import blockwise
from torchcubed.lazy.build import Lazy, task_memory
from torchcubed.lazy.fitting import with_whole_axes
from torchcubed.lazy.operands import lazy_of, on_host
from torchcubed.lazy.reductions.axes import chunk_size
from torchcubed.lazy.reductions.columnsort import columnsort
from torchcubed.lazy.reductions.lanes import last_value, order_along, sort_bytes, sorted_along


def sort(
    a: Any,
    axis: int | None = -1,
    kind: Any = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Lazy:
    """The values in order, with NaN as the greatest. The axis may be larger than memory.

    >>> torchcubed.lazy.sort(cubed.asarray([3, 1, 2], chunks=2, spec=spec)).compute().tolist()
    [1, 2, 3]
    """
    np.sort([], kind=kind, stable=stable)
    return _ordered("sort", a, axis, descending, with_order=False)


def argsort(
    a: Any,
    axis: int | None = -1,
    kind: Any = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Lazy:
    """The positions that put the values in order. Equal values always keep their order.

    >>> torchcubed.lazy.argsort(cubed.asarray([3, 1, 2], chunks=2, spec=spec)).compute().tolist()
    [1, 2, 0]
    """
    np.sort([], kind=kind, stable=stable)
    x = lazy_of(a)
    return _ordered("argsort", x, axis if x.ndim else None, descending, with_order=True)


def partition(a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect") -> Lazy:
    """The values with each `kth` in its sorted place. Here all the others are too.

    >>> x = cubed.asarray([3, 1, 2], chunks=2, spec=spec)
    >>> torchcubed.lazy.partition(x, 1).compute().tolist()
    [1, 2, 3]
    """
    return _checked(_ordered("partition", a, axis, False, with_order=False), kth, axis)


def argpartition(a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect") -> Lazy:
    """The positions that put each `kth` value in its sorted place.

    >>> x = cubed.asarray([3, 1, 2], chunks=2, spec=spec)
    >>> torchcubed.lazy.argpartition(x, 1).compute().tolist()
    [1, 2, 0]
    """
    return _checked(_ordered("argpartition", a, axis, False, with_order=True), kth, axis)


def _checked(result: Lazy, kth: Any, axis: int | None) -> Lazy:
    places, length = np.ravel(on_host(kth)), result.shape[axis or 0]
    if places.dtype.kind not in "iu":
        raise TypeError("Partition index must be integer")
    if result.size and (outside := places[(places < -length) | (places >= length)]).size:
        raise ValueError(f"kth(={outside[0]}) out of bounds ({length})")
    return result


def _ordered(label: str, a: Any, axis: int | None, descending: bool, with_order: bool) -> Lazy:
    x = lazy_of(a)
    if axis is None:
        x, axis = shapes.reshape(x, (-1,)), 0
    axis = normalize_axis_index(axis, x.ndim)
    dtype = np.dtype("int64") if with_order else x.dtype
    scratch = sort_bytes(x, with_order=with_order)
    cost = 3 * x.dtype.itemsize + scratch + 2 * dtype.itemsize
    if x.size and x.shape[axis] * cost > task_memory(x) and last_value(x.dtype, False) is not None:
        return columnsort(label, x, axis, descending, with_order)
    x = with_whole_axes(label, x, [axis], cost) if x.size else x
    return blockwise(
        label,
        partial(order_along if with_order else sorted_along, axis=axis, descending=descending),
        range(x.ndim),
        (x, range(x.ndim)),
        dtype=dtype,
        extra_bytes=scratch * chunk_size(x),
        selectable=[each for each in range(x.ndim) if each != axis],
    )
