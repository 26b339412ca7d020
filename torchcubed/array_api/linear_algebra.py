"""The linear algebra functions of the main namespace."""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcubed._task import workspace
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
from torchcubed.array_api.reduce import finished, working_dtype
from torchcubed.array_api.rules.axes import paired_axes
from torchcubed.array_api.ufuncs import ufunc
from torchcubed.devices.buffers import empty_tensor
from torchcubed.devices.cpu import blas_threads
from torchcubed.devices.driver import CPU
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


# The matrix product of two storage tensors of one dtype, on any device.


# Fewer multiplications than this are over before another thread has started.
_WORTH_A_THREAD = 1 << 25


def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for storage tensors of one dtype, each with at least two dimensions."""
    if a.dtype == torch.bool:
        return matrix_product(a.float(), b.float()) > 0
    if not (a.is_floating_point() or a.is_complex()):
        return torch.matmul(a, b) if a.device == CPU else blockwise_product(a, b)
    if a.device == CPU and a.dtype.itemsize == 2:
        return matrix_product(a.float(), b.float()).to(a.dtype)
    return _by_blas(a, b) if a.device == CPU else torch.matmul(a, b)


def _by_blas(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's BLAS, on the tensors' own memory.

    torch's MKL is slower on AMD's processors, and adds thin products up with more error. Its oneDNN
    is no faster than NumPy, is less accurate, and keeps memory for each shape that it has seen.
    """
    left, right = _blas_operand(a), _blas_operand(b)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = empty_tensor((*batch, a.shape[-2], b.shape[-1]), a.dtype, CPU)
    out = result.numpy()

    def multiply(rows: slice) -> None:
        with np.errstate(all="ignore"):
            np.matmul(left[..., rows, :], right, out=out[..., rows, :])

    # BLAS has the threads of one worker among many. A task with a larger share splits its rows.
    parts = min(out.size * a.shape[-1] // _WORTH_A_THREAD, a.shape[-2])
    if parts > 1 and (parts := min(parts, torch.get_num_threads() // blas_threads())) > 1:
        edges = [a.shape[-2] * index // parts for index in range(parts + 1)]
        with ThreadPoolExecutor(parts, "torchcubed-product") as pool:
            list(pool.map(multiply, itertools.starmap(slice, itertools.pairwise(edges))))
    else:
        multiply(slice(None))
    return result


def _blas_operand(x: Tensor) -> np.ndarray:
    """`x` as NumPy's array, with strides that BLAS takes. NumPy before 2.3 is slow on others."""
    (rows, columns), (down, across) = x.shape[-2:], x.stride()[-2:]
    is_dense = (across == 1 and down >= columns) or (down == 1 and across >= rows)
    return (x if is_dense else x.contiguous()).numpy(force=True)


def blockwise_product(a: Tensor, b: Tensor) -> Tensor:
    """For integers on a device: multiply and add as many steps of the inner axis as will fit."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = a.new_zeros((*batch, a.shape[-2], b.shape[-1]))
    step = max(1, workspace() // max(result.nbytes, 1) - 1)
    for start in range(0, a.shape[-1], step):
        left, right = a[..., start : start + step], b[..., start : start + step, :]
        if step == 1:
            result.addcmul_(left, right)
        else:
            result += (left[..., None] * right[..., None, :, :]).sum(-2, dtype=a.dtype)
    return result
