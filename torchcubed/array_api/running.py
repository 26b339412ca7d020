"""Scans on the CPU as one loop over the rows, each of which is still in the cache for the next.

torch and NumPy scan one lane at a time. Along an outer axis that misses the cache at each element.
"""

from typing import Any

import numpy as np
import torch

from torchcubed.array_api.array import Array, node_of, wrap
from torchcubed.array_api.operands import cast, computed
from torchcubed.devices.buffers import host_array
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import from_numpy, to_numpy
from torchcubed.kernels import record
from torchcubed.kernels.node import Node

# A row repays its calls if it has this many elements, in stretches that fill some vectors.
SHORTEST_ROW, _SHORTEST_STRETCH = 512, 16
# A fill prepares this many elements at a time, which stay in the cache for their rows' turns.
_SLAB = 1 << 16


def goes_by_rows(x: Any, axis: int) -> bool:
    """Whether the loops here take `x`, and are the quicker way. This may evaluate it."""
    if not is_plain(x) or x.size < SHORTEST_ROW * x.shape[axis] or not x.size:
        return False
    return not 0 < record.tensor_of(node_of(x)).stride(axis) < _SHORTEST_STRETCH


def is_plain(x: Any) -> bool:
    """Whether `x` is on the CPU, and has a dtype for which NumPy has vector instructions."""
    is_on_cpu = type(x) is Array and node_of(x).device == CPU
    return is_on_cpu and (x.dtype.kind in "biu" or x.dtype in (np.float32, np.float64))


def accumulated(
    ufunc: np.ufunc, x: Array, axis: int, carry: Array | None = None, decay: float = 1
) -> Array:
    """`ufunc.accumulate` in the dtype of `x`, going on from the row `carry`.

    Each row's result is multiplied by `decay` as it goes into the next.
    """

    def loop(result: np.ndarray, rows: np.ndarray, last: np.ndarray | None) -> None:
        if last is None:
            result[0] = last = rows[0]
            result, rows = result[1:], rows[1:]
        with np.errstate(all="ignore"):
            for row, target in zip(rows, result, strict=True):
                last = last if decay == 1 else np.multiply(last, decay, out=target)
                last = ufunc(last, row, out=target)

    def run(tensor: torch.Tensor, *carried: torch.Tensor) -> torch.Tensor:
        result = host_array(x.shape, x.dtype)
        rows, *last = (to_numpy(t, x.dtype).swapaxes(0, axis) for t in (tensor, *carried))
        loop(result.swapaxes(0, axis), rows, last[0][0] if last else None)
        return from_numpy(result)

    nodes = [node_of(x), *_carried(carry, x, axis)]
    return wrap(computed(f"{ufunc.__name__}.accumulate", run, nodes, x.dtype))


def continued(x: Array, gappy: Array, axis: int, carry: Array | None, *, adds: bool) -> Array:
    """Where `gappy` is NaN, the result of the row before replaces `x`, or with `adds` is added.

    The loop works on bits, as integers. A choice by a mask would be slow where gaps are irregular.
    """
    bits = np.dtype(f"i{x.dtype.itemsize}")

    def run(tensor: torch.Tensor, values: torch.Tensor, *carried: torch.Tensor) -> torch.Tensor:
        whole = host_array(x.shape, x.dtype)
        result, tested = whole.view(bits).swapaxes(0, axis), values.numpy().swapaxes(0, axis)
        rows, *before = (t.numpy().view(bits).swapaxes(0, axis) for t in (tensor, *carried))
        last = (before[0] if before else rows)[0]
        if adds and not before:
            last = np.zeros_like(last)
        step = max(1, _SLAB // rows[0].size)
        scratch, merge = np.empty_like(result[:step]), np.add if adds else np.bitwise_or
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            targets = result[part]
            taken = scratch[: len(targets)]
            is_gap = np.isnan(tested[part])
            np.copyto(taken, np.negative(is_gap.view(np.int8)))  # every bit is set in a gap
            np.bitwise_and(rows[part], -1 if adds else np.invert(taken, targets), targets)
            for kept, target in zip(taken, targets, strict=True):
                last = merge(np.bitwise_and(kept, last, kept), target, target)
        return from_numpy(whole)

    nodes = [node_of(x), node_of(gappy), *_carried(carry, x, axis)]
    return wrap(computed("fill", run, nodes, x.dtype))


def _carried(carry: Array | None, x: Array, axis: int) -> list[Node]:
    row = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return [] if carry is None else [record.broadcast(cast(node_of(carry), x.dtype), row)]
