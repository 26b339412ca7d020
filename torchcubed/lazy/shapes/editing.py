"""Cutting an array into parts, and taking parts out of it or putting them in."""

import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from torchcubed.array_api.rules.keys import along
from torchcubed.lazy.build import Lazy, chunk_shape
from torchcubed.lazy.operands import as_lazy
from torchcubed.lazy.shapes.axes import moveaxis, with_ndim
from torchcubed.lazy.shapes.broadcasting import broadcast_to
from torchcubed.lazy.shapes.indexing import get_item
from torchcubed.lazy.shapes.joining import concatenated
from torchcubed.lazy.shapes.keys import from_zero
from torchcubed.lazy.shapes.moves import INDEX, cast, in_memory, lazy
from torchcubed.lazy.shapes.selecting import with_axis
from torchcubed.plan.grid import replaced

# Up to this many places are edited by joining slices, which needs no index as long as the axis.
_MOST_CUTS = 32


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Lazy]:
    """Cut at some indices, or into a number of parts that are as equal as can be.

    >>> [x.tolist() for x in np.array_split(cubed.arange(3, spec=spec), 2)]
    [[0, 1], [2]]
    """
    x, given = lazy(ary, indices_or_sections), in_memory(indices_or_sections)
    axis, cuts = normalize_axis_index(axis, x.ndim), given.tolist()
    if not given.ndim:
        if int(cuts) <= 0:
            raise ValueError("number sections must be larger than 0.")
        each, extra = divmod(x.shape[axis], int(cuts))
        cuts = [each * part + min(part, extra) for part in range(1, int(cuts))]
    return [get_item(x, along(axis, slice(*p))) for p in itertools.pairwise([0, *cuts, None])]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Lazy]:
    """Cut at some indices, or into a number of equal parts.

    >>> [x.tolist() for x in np.split(cubed.arange(3, spec=spec), [1])]
    [[0], [1, 2]]
    """
    x, given = lazy(ary, indices_or_sections), in_memory(indices_or_sections)
    if not given.ndim and x.shape[axis] % given.item():
        raise ValueError("array split does not result in an equal division")
    return array_split(x, given, axis)


def hsplit(ary: Any, indices_or_sections: Any) -> list[Lazy]:
    """`split` along the second axis, or along the only one.

    >>> [x.shape for x in np.hsplit(cubed.ones((2, 4), spec=spec), 2)]
    [(2, 2), (2, 2)]
    """
    return split(_with_axes("hsplit", ary, 1), indices_or_sections, int(np.ndim(ary) > 1))


def vsplit(ary: Any, indices_or_sections: Any) -> list[Lazy]:
    """`split` along the first axis.

    >>> [x.shape for x in np.vsplit(cubed.ones((2, 4), spec=spec), 2)]
    [(1, 4), (1, 4)]
    """
    return split(_with_axes("vsplit", ary, 2), indices_or_sections, 0)


def dsplit(ary: Any, indices_or_sections: Any) -> list[Lazy]:
    """`split` along the third axis.

    >>> [x.shape for x in np.dsplit(cubed.ones((1, 1, 4), spec=spec), 2)]
    [(1, 1, 2), (1, 1, 2)]
    """
    return split(_with_axes("dsplit", ary, 3), indices_or_sections, 2)


def _with_axes(name: str, ary: Any, count: int) -> Lazy:
    x = lazy(ary)
    if x.ndim < count:
        raise ValueError(f"{name} only works on arrays of {count} or more dimensions")
    return x


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Lazy, ...]:
    """The slices along an axis, without that axis.

    >>> [x.tolist() for x in np.unstack(cubed.asarray([[1, 2], [3, 4]], spec=spec), axis=1)]
    [[1, 3], [2, 4]]
    """
    x = _with_axes("unstack", x, 1)
    axis = normalize_axis_index(axis, x.ndim)
    return tuple(get_item(x, along(axis, index)) for index in range(x.shape[axis]))


def delete(arr: Any, obj: Any, axis: int | None = None) -> Lazy:
    """The array without the slices along an axis that `obj` selects.

    >>> np.delete(cubed.arange(4, spec=spec), [0, 2]).tolist()
    [1, 3]
    """
    x, axis = with_axis(lazy(arr, obj), axis)
    length = x.shape[axis]
    if isinstance(obj, slice) and (gone := range(length)[obj]) and abs(gone.step) == 1:
        lowest, highest = sorted([gone[0], gone[-1]])
        return _without(x, axis, [(lowest, highest + 1)])
    given = np.arange(*obj.indices(length)) if isinstance(obj, slice) else in_memory(obj)
    if given.dtype == bool:
        if given.shape != (length,):
            raise ValueError(f"a boolean obj must have one axis, of length {length}")
        return get_item(x, along(axis, ~given))
    positions: Any = np.unique(from_zero(_integers(given), axis, length)) if given.size else []
    if len(positions) <= _MOST_CUTS:
        return _without(x, axis, [(at, at + 1) for at in positions])
    kept = np.ones(length, bool)
    kept[positions] = False
    return get_item(x, along(axis, kept))


def _integers(given: np.ndarray) -> np.ndarray:
    if given.size and given.dtype.kind not in "iu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    return given.astype(INDEX)


def _without(x: Lazy, axis: int, gaps: list[tuple[int, int]]) -> Lazy:
    ends = [0, *itertools.chain(*gaps), None]
    parts = [get_item(x, along(axis, slice(*p))) for p in zip(ends[::2], ends[1::2], strict=True)]
    return concatenated("delete", parts, axis, chunks=chunk_shape(x) if x.size else None)


def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Lazy:
    """The array with `values` before the slices along an axis that `obj` selects.

    >>> np.insert(cubed.arange(3, spec=spec), [1, 3], [8, 9]).tolist()
    [0, 8, 1, 2, 9]
    """
    x, axis = with_axis(lazy(arr, obj, values), axis)
    length = x.shape[axis]
    given = np.arange(*obj.indices(length)) if isinstance(obj, slice) else in_memory(obj)
    if given.ndim > 1 or (given.dtype == bool and not given.ndim):
        raise ValueError("index array argument obj to insert must be one dimensional or scalar")
    positions = np.flatnonzero(given) if given.dtype == bool else _integers(given).ravel()
    if (outside := positions[abs(positions) > length]).size:
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {length}")
    positions = np.where(positions < 0, positions + length, positions)
    new = with_ndim(as_lazy(cast(values, x.dtype), x.spec), x.ndim)
    new = new if given.ndim else moveaxis(new, 0, axis)
    count = new.shape[axis] if len(positions) == 1 else len(positions)
    new = broadcast_to(new, replaced(x.shape, axis, count))
    if len(positions) > _MOST_CUTS:
        index = np.insert(np.arange(length), positions, length + np.arange(count))
        return get_item(concatenated("insert", [x, new], axis), along(axis, index))
    order = np.argsort(positions, kind="stable")
    old = array_split(x, positions[order], axis)
    pieces = [new] if len(order) == 1 else [get_item(new, along(axis, [i])) for i in order]
    parts = [old[0], *itertools.chain(*zip(pieces, old[1:], strict=True))]
    return concatenated("insert", parts, axis, chunks=chunk_shape(x) if x.size else None)
