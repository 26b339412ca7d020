"""Reading diagonals, and making matrices of them."""

from typing import Any

import numpy as np

from torchcubed.lazy.build import Lazy
from torchcubed.lazy.elements.ranges import eye
from torchcubed.lazy.elements.values import where
from torchcubed.lazy.shapes.axes import expand_dims, moveaxis
from torchcubed.lazy.shapes.indexing import get_item
from torchcubed.lazy.shapes.moves import lazy, stand_in
from torchcubed.lazy.shapes.reshaping import ravel
from torchcubed.lazy.shapes.stacking import concat


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Lazy:
    """A diagonal of two axes, as the last axis. Only the chunks that it crosses are read.

    >>> np.diagonal(cubed.asarray([[1, 2], [3, 4]], spec=spec)).tolist()
    [1, 4]
    """
    x = lazy(a)
    steps = np.arange(stand_in(x.shape).diagonal(offset, axis1, axis2).shape[-1])
    key = (..., steps + max(-offset, 0), steps + max(offset, 0))
    return get_item(moveaxis(x, (axis1, axis2), (-2, -1)), key)


def diag(v: Any, k: int = 0) -> Lazy:
    """A diagonal of a matrix, or the matrix that has a vector as that diagonal.

    >>> np.diag(cubed.asarray([1, 2], spec=spec)).tolist()
    [[1, 0], [0, 2]]
    """
    x = lazy(v)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    padding = np.zeros(abs(k), x.dtype)
    column = expand_dims(concat([x, padding] if k > 0 else [padding, x]), 1)
    return where(eye(len(column), k=k, dtype=bool, spec=x.spec), column, np.zeros((), x.dtype))


def diagflat(v: Any, k: int = 0) -> Lazy:
    """The matrix that has the flattened array as a diagonal.

    >>> np.diagflat(cubed.asarray([[1], [2]], spec=spec)).tolist()
    [[1, 0], [0, 2]]
    """
    return diag(ravel(v), k)
