"""The linear algebra functions of the main namespace."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchcubed.array_api import statistical
from torchcubed.array_api.array import Array, node_of, wrap
from torchcubed.array_api.elementwise import conj
from torchcubed.array_api.manipulation import moveaxis, permute_dims, reshape
from torchcubed.array_api.operands import (
    as_array,
    cast,
    common,
    computed,
    numpy_fallback,
    operand,
)
from torchcubed.array_api.products import matrix_product
from torchcubed.array_api.reduce import finished, working_dtype
from torchcubed.array_api.rules.axes import paired_axes
from torchcubed.array_api.ufuncs import ufunc
from torchcubed.kernels import record


@numpy_fallback
def matmul(x1: Any, x2: Any, /) -> Array:
    a, b = common(x1, x2)
    if not a.shape or not b.shape:
        raise ValueError("matmul: an operand has no dimensions: use * to multiply by a scalar")
    left = a if len(a.shape) > 1 else record.rearrange(a, (None, 0))
    right = b if len(b.shape) > 1 else record.rearrange(b, (0, None))
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} differ in their core dimension")
    batch = len(np.broadcast_shapes(left.shape[:-2], right.shape[:-2]))
    product = computed("matmul", matrix_product, [left, right], a.dtype)
    added = tuple(batch + side for side, x in enumerate((a, b)) if len(x.shape) == 1)
    return finished(product, added, keepdims=False)


@numpy_fallback
def matrix_transpose(x: Any, /) -> Array:
    x = as_array(x)
    if x.ndim < 2:
        raise ValueError(f"Input array must be at least 2-dimensional, but it is {x.ndim}")
    return moveaxis(x, -1, -2)


@numpy_fallback
def tensordot(x1: Any, x2: Any, /, *, axes: int | Sequence[Any] = 2) -> Array:
    a, b = as_array(x1), as_array(x2)
    inner_a, inner_b = paired_axes("tensordot", a.shape, b.shape, axes)
    lengths = [a.shape[axis] for axis in inner_a]
    outer_a = [axis for axis in range(a.ndim) if axis not in inner_a]
    outer_b = [axis for axis in range(b.ndim) if axis not in inner_b]
    rows, columns = [a.shape[axis] for axis in outer_a], [b.shape[axis] for axis in outer_b]
    left = reshape(permute_dims(a, [*outer_a, *inner_a]), (math.prod(rows), math.prod(lengths)))
    right = reshape(permute_dims(b, [*inner_b, *outer_b]), (math.prod(lengths), math.prod(columns)))
    return wrap(node_of(reshape(matmul(left, right), rows + columns)))


@numpy_fallback
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    a, b = (moveaxis(node, axis, -1) for node in common(operand(x1), operand(x2)))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: lengths {a.shape[-1]} and {b.shape[-1]} differ on axis {axis}")
    work = working_dtype(a.dtype)
    terms = ufunc("multiply", conj(a) if a.dtype.kind == "c" else a, b, dtype=work)
    return wrap(cast(node_of(statistical.sum(terms, axis=-1, dtype=work)), a.dtype))
