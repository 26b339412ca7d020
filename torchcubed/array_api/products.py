"""The matrix product of two storage tensors of one dtype, on any device."""

import platform
from functools import cache

import numpy as np
import torch
from torch import Tensor

from torchcubed.devices.driver import CPU
from torchcubed.devices.torch_internals import onednn_product

# Elements in the temporary of an integer product on a device that has no kernel for one.
_BLOCK_SIZE = 1 << 22
_SHORTEST_FOR_ONEDNN = 128


def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    """Both have at least two dimensions."""
    if a.dtype == torch.bool:
        return matrix_product(a.float(), b.float()) > 0
    if not (a.is_floating_point() or a.is_complex()):
        return torch.matmul(a, b) if a.device == CPU else blockwise_product(a, b)
    if a.device == CPU and a.dtype.itemsize == 2:
        return matrix_product(a.float(), b.float()).to(a.dtype)
    large = min(*a.shape, *b.shape) > 0 and min(*a.shape[-2:], b.shape[-1]) >= _SHORTEST_FOR_ONEDNN
    if large and a.dtype == torch.float32 and a.device == CPU and onednn_is_faster():
        return _each_by_onednn(a, b)
    return torch.matmul(a, b)


@cache
def onednn_is_faster() -> bool:
    """MKL, which `torch.matmul` calls, leaves AVX-512 unused on AMD's processors."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    try:
        with open("/proc/cpuinfo") as description:
            return "AuthenticAMD" in description.read(4096)
    except OSError:
        return "AuthenticAMD" in platform.processor()


def _each_by_onednn(a: Tensor, b: Tensor) -> Tensor:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    if not batch:
        return onednn_product(a, b)
    result = a.new_empty((*batch, a.shape[-2], b.shape[-1]))
    for index in np.ndindex(batch):
        result[index] = onednn_product(a[index], b[index])
    return result


def blockwise_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiply and add, a few steps of the inner axis at a time."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = a.new_zeros((*batch, a.shape[-2], b.shape[-1]))
    step = max(1, _BLOCK_SIZE // max(result.numel(), 1))
    for start in range(0, a.shape[-1], step):
        terms = a[..., start : start + step, None] * b[..., None, start : start + step, :]
        result += terms.sum(-2, dtype=a.dtype)
    return result
