"""The matrix product of two storage tensors of one dtype, on any device."""

import torch
from torch import Tensor

from torchcubed.devices.driver import CPU

# Elements in the temporary of an integer product on a device that has no kernel for one.
_BLOCK_SIZE = 1 << 22


def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    """Both have at least two dimensions."""
    if a.dtype == torch.bool:
        return matrix_product(a.float(), b.float()) > 0
    if not (a.is_floating_point() or a.is_complex()):
        return torch.matmul(a, b) if a.device == CPU else blockwise_product(a, b)
    if a.device == CPU and a.dtype.itemsize == 2:
        return matrix_product(a.float(), b.float()).to(a.dtype)
    return torch.matmul(a, b)


def blockwise_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiply and add, a few steps of the inner axis at a time."""
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = a.new_zeros((*batch, a.shape[-2], b.shape[-1]))
    step = max(1, _BLOCK_SIZE // max(result.numel(), 1))
    for start in range(0, a.shape[-1], step):
        terms = a[..., start : start + step, None] * b[..., None, start : start + step, :]
        result += terms.sum(-2, dtype=a.dtype)
    return result
