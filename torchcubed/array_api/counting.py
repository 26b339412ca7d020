"""Counting within a chunk, for lazy histograms and selection. Neither waits for a device."""

from typing import Any

import torch

from torchcubed.array_api.array import Array, wrap
from torchcubed.array_api.keys import INDEX
from torchcubed.array_api.operands import computed, operand


def counts_below(lanes: Any, bounds: Any) -> Array:
    """How many of each sorted lane of signed integers are below each of that lane's bounds."""

    def search(table: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        values = values.expand(*table.shape[:-1], values.shape[-1])
        return torch.searchsorted(table.contiguous(), values.contiguous())

    return wrap(computed("searchsorted", search, [operand(lanes), operand(bounds)], INDEX))


def totals_by_place(places: Any, weights: Any, size: int) -> Array:
    """For each place below `size`, the sum of its weights, or its count if they are None."""
    terms = operand(1 if weights is None else weights)

    def add_up(index: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        values = values.expand(index.shape).reshape(-1)
        return values.new_zeros(size).index_add_(0, index.reshape(-1), values)

    return wrap(computed("bincount", add_up, [operand(places), terms], terms.dtype))
