"""Sorting functions, and the order that searching and the set functions share with them."""

from typing import Any

import torch
from numpy.lib.array_utils import normalize_axis_index

from torchcubed.array_api.array import Array, wrap
from torchcubed.array_api.keys import INDEX
from torchcubed.array_api.manipulation import reshape
from torchcubed.array_api.operands import DType, computed, numpy_fallback, operand
from torchcubed.kernels.node import Node
from torchcubed.kernels.operations.families import families
from torchcubed.kernels.operations.integers import flip_order


def comparable(tensor: torch.Tensor, dtype: DType) -> torch.Tensor:
    """A tensor that torch orders as NumPy orders these real values."""
    if "unsigned" in families(dtype):
        return flip_order(tensor)
    return tensor.to(torch.uint8) if dtype.kind == "b" else tensor


def sort_order(
    tensor: torch.Tensor, dtype: DType, axis: int, descending: bool = False
) -> torch.Tensor:
    """A stable `argsort` of a storage tensor. NaN is larger than any number."""
    if dtype.kind != "c":
        return comparable(tensor, dtype).argsort(dim=axis, descending=descending, stable=True)
    order = tensor.imag.argsort(dim=axis, descending=descending, stable=True)
    for key in (tensor.real, 2 * tensor.real.isnan() + tensor.imag.isnan()):
        again = key.gather(axis, order).argsort(dim=axis, descending=descending, stable=True)
        order = order.gather(axis, again)
    return order


def _along(x: Any, axis: int | None) -> tuple[Node, int]:
    node = operand(x if axis is not None else reshape(x, (-1,)))
    return node, normalize_axis_index(axis or 0, len(node.shape))


@numpy_fallback
def argsort(
    x: Any, /, *, axis: int | None = -1, descending: bool = False, stable: bool = True
) -> Array:
    node, dim = _along(x, axis)
    return wrap(
        computed("argsort", lambda t: sort_order(t, node.dtype, dim, descending), [node], INDEX)
    )


@numpy_fallback
def sort(
    x: Any, /, *, axis: int | None = -1, descending: bool = False, stable: bool = True
) -> Array:
    node, dim = _along(x, axis)

    def ordered(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.gather(dim, sort_order(tensor, node.dtype, dim, descending))

    return wrap(computed("sort", ordered, [node], node.dtype))
