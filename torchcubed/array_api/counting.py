"""Counts and totals within a chunk, for means, quantiles and histograms. None awaits a device."""

import math
from typing import Any

import numpy as np
import torch

from torchcubed.array_api.array import Array, device_of, wrap
from torchcubed.array_api.keys import INDEX
from torchcubed.array_api.operands import DType, cast, computed, operand
from torchcubed.array_api.reduce import finished
from torchcubed.array_api.statistical import count_numbers
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import to_numpy
from torchcubed.kernels import record
from torchcubed.kernels.operations import SUM_OF_FEW, SUM_OF_SINGLES

# On the CPU a histogram takes this many values at a time, so that its temporaries stay in cache.
PIECE = 1 << 16
# Up to this many bins, single precision finds a value's bin or one next to it.
_MOST_BINS_IN_FLOAT32 = 1 << 16
# So many singles may be added one after another. NumPy does that with any number of rows.
_FEW_TERMS = 128
_DOUBLE = np.dtype("float64")


def numbers_along(x: Any, axes: tuple[int, ...], keepdims: bool) -> Array:
    """How many values are not NaN."""
    return finished(count_numbers(operand(x), axes), axes, keepdims)


def chunk_total(x: Any, axes: tuple[int, ...], dtype: DType, *, as_single: bool) -> Any:
    """The sum in `dtype` or a wider one, with its axes kept.

    With `as_single` it need be only as exact as a float32, which the CPU reaches sooner.
    """
    is_on_cpu = type(x) is Array and device_of(x) == CPU
    if not (as_single and is_on_cpu and x.dtype == np.float32 and x.size):
        return np.sum(x, axes, dtype, keepdims=True)
    if dtype == np.float32 and math.prod(x.shape[axis] for axis in axes) <= _FEW_TERMS:
        return wrap(record.reduce(SUM_OF_FEW, operand(x), axes))
    return wrap(record.reduce(SUM_OF_SINGLES, cast(operand(x), _DOUBLE), axes))


def numbers_in_sorted(lanes: Any) -> Array:
    """The same along a sorted last axis, which is kept. It reads few of the values."""

    def count(tensor: torch.Tensor) -> torch.Tensor:
        length = tensor.shape[-1]
        step = math.isqrt(length)
        coarse = (~tensor[..., step - 1 :: step].isnan()).sum(-1, keepdim=True) * step
        places = coarse + torch.arange(step, device=tensor.device)
        fine = ~tensor.gather(-1, places.clamp(max=length - 1)).isnan() & (places < length)
        return coarse + fine.sum(-1, keepdim=True)

    return wrap(computed("count", count, [operand(lanes)], INDEX))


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


def counts_by_sorting(edges: Array, values: Array) -> Array:
    """A histogram on the CPU. NumPy sorts a piece of the values, and finds the edges in that."""

    def count(bounds: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        counts = np.histogram(to_numpy(tensor, values.dtype), to_numpy(bounds, edges.dtype))[0]
        return torch.from_numpy(counts)

    return wrap(computed("histogram", count, [operand(edges), operand(values)], INDEX))


def totals_in_even_bins(edges: Any, values: Any, weights: Any) -> Array:
    """A histogram whose edges are evenly spaced floats. The last bin holds its upper edge."""
    bounds, terms = operand(edges), operand(1 if weights is None else weights)

    def add_up(edges: torch.Tensor, values: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
        bins, flat = len(edges) - 1, values.reshape(-1)
        terms = terms.expand(values.shape).reshape(-1)
        least = torch.float32 if bins <= _MOST_BINS_IN_FLOAT32 else torch.float64
        edges = edges.to(torch.promote_types(edges.dtype, least))
        uppers = torch.cat([edges[1:-1], edges[-1:].nextafter(edges.new_full((1,), math.inf))])
        # The first and the last total take what is outside the bins.
        totals, span = terms.new_zeros(bins + 2), edges[-1] - edges[0]
        step = PIECE if flat.device == CPU else max(len(flat), 1)
        for piece, amounts in zip(flat.split(step), terms.split(step), strict=True):
            piece = piece.to(edges.dtype)
            near = (piece - edges[0]).div_(span).mul_(bins).nan_to_num_(0).clamp_(0, bins - 1).int()
            # Rounding may have given a neighbour of the right bin: the edges themselves decide.
            passed = [piece >= each.index_select(0, near) for each in (edges, uppers)]
            totals.index_add_(0, near.add_(passed[0]).add_(passed[1]), amounts)
        return totals[1:-1]

    nodes = [bounds, cast(operand(values), bounds.dtype), terms]
    return wrap(computed("histogram", add_up, nodes, terms.dtype))
