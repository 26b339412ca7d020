"""`concat` and `stack`, and NumPy's other ways of joining arrays."""

from typing import Any

import numpy as np

from torchcubed.lazy.build import Lazy
from torchcubed.lazy.shapes.axes import atleast_3d, expand_dims, with_ndim
from torchcubed.lazy.shapes.joining import concatenated
from torchcubed.lazy.shapes.moves import array_of, is_lazy
from torchcubed.lazy.shapes.reshaping import ravel


def concat(
    arrays: Any,
    /,
    axis: int | None = 0,
    *,
    dtype: Any = None,
    casting: str = "same_kind",
    chunks: Any = None,
) -> Lazy:
    """Join arrays along an axis that they have, or with None their flattened elements.

    >>> np.concatenate([cubed.arange(2, spec=spec), [0.5]]).tolist()
    [0.0, 1.0, 0.5]
    """
    parts = _listed(arrays)
    if axis is None:
        parts = [ravel(x) if is_lazy(x) else x.ravel() for x in parts]
    return concatenated("concat", parts, axis or 0, dtype, casting, chunks)


concatenate = concat


def stack(arrays: Any, axis: int = 0, *, dtype: Any = None, casting: str = "same_kind") -> Lazy:
    """Join arrays of one shape along a new axis.

    >>> np.stack([cubed.arange(2, spec=spec), [5, 6]], axis=1).tolist()
    [[0, 5], [1, 6]]
    """
    parts = _listed(arrays)
    if not parts:
        raise ValueError("need at least one array to stack")
    if len({x.shape for x in parts}) > 1:
        raise ValueError("all input arrays must have the same shape")
    parts = [expand_dims(x, axis) if is_lazy(x) else np.expand_dims(x, axis) for x in parts]
    return concatenated("stack", parts, axis, dtype, casting)


def hstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Lazy:
    """Join arrays along their second axis, or along their only one.

    >>> np.hstack([cubed.arange(2, spec=spec), 7]).tolist()
    [0, 1, 7]
    """
    parts = [_padded(x, 1) for x in _listed(tup)]
    return concatenated("hstack", parts, int(any(x.ndim > 1 for x in parts)), dtype, casting)


def vstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Lazy:
    """Join arrays along their first axis, taking vectors for rows.

    >>> np.vstack([cubed.arange(2, spec=spec), [5, 6]]).tolist()
    [[0, 1], [5, 6]]
    """
    return concatenated("vstack", [_padded(x, 2) for x in _listed(tup)], 0, dtype, casting)


def dstack(tup: Any) -> Lazy:
    """Join arrays along their third axis.

    >>> np.dstack([cubed.arange(2, spec=spec), [5, 6]]).tolist()
    [[[0, 5], [1, 6]]]
    """
    parts = [atleast_3d(x) if is_lazy(x) else np.atleast_3d(x) for x in _listed(tup)]
    return concatenated("dstack", parts, 2)


def column_stack(tup: Any) -> Lazy:
    """Join arrays along their second axis, taking vectors for columns.

    >>> np.column_stack([cubed.arange(2, spec=spec), [5, 6]]).tolist()
    [[0, 5], [1, 6]]
    """
    parts = [x if x.ndim > 1 else _padded(x, 2).T for x in _listed(tup)]
    return concatenated("column_stack", parts, 1)


def append(arr: Any, values: Any, axis: int | None = None) -> Lazy:
    """`arr` followed by `values`, both flattened unless there is an axis.

    >>> np.append(cubed.arange(2, spec=spec), 7).tolist()
    [0, 1, 7]
    """
    return concat([arr, values], axis)


def block(arrays: Any) -> Lazy:
    """Put an array together from nested lists of its parts.

    >>> np.block([[cubed.arange(2, spec=spec), 7], [np.array([3, 4, 5])]]).tolist()
    [[0, 1, 7], [3, 4, 5]]
    """
    depth, ndim = _nesting(arrays)

    def assembled(item: Any, level: int) -> Any:
        if not level:
            return _padded(array_of(item), max(depth, ndim))
        parts = [assembled(each, level - 1) for each in item]
        if any(map(is_lazy, parts)) or level == depth:
            return concatenated("block", parts, -level)
        return np.concatenate(parts, -level)

    return assembled(arrays, depth)


def _nesting(item: Any) -> tuple[int, int]:
    """How deep the lists are, and the most axes that an array in them has."""
    if isinstance(item, tuple):
        raise TypeError("block takes lists to arrange its parts, not tuples")
    if not isinstance(item, list):
        return 0, array_of(item).ndim
    if not item:
        raise ValueError("a list that is given to block cannot be empty")
    depths, ndims = zip(*map(_nesting, item), strict=True)
    if len(set(depths)) > 1:
        raise ValueError(f"List depths are mismatched: parts are at depths {sorted(set(depths))}")
    return depths[0] + 1, max(ndims)


def _listed(arrays: Any) -> list[Any]:
    """Parts in memory stay there, so that they can be given the chunks of the result."""
    if is_lazy(arrays):
        return [arrays[index, ...] for index in range(len(arrays))]
    return list(map(array_of, arrays))


def _padded(x: Any, ndim: int) -> Any:
    return with_ndim(x, ndim) if is_lazy(x) else x[(*[None] * (ndim - x.ndim), ...)]
