"""The matrix product of two storage tensors of one dtype, on any device."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from torchcubed._task import workspace
from torchcubed.devices.buffers import empty_tensor
from torchcubed.devices.cpu import blas_threads
from torchcubed.devices.driver import CPU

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
