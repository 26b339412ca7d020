"""Set functions. The unique values come sorted, and every NaN counts as distinct."""

from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed.array_api.array import Array, wrap
from torchcubed.array_api.keys import INDEX
from torchcubed.array_api.operands import (
    DType,
    cast,
    common,
    computed,
    numpy_fallback,
    operand,
    promoted,
)
from torchcubed.array_api.running import is_plain
from torchcubed.array_api.sorting import sort_order, sorted_tensor
from torchcubed.devices.dtypes import to_numpy
from torchcubed.kernels import record

# On the CPU, NumPy compares an array with each of so many values sooner than torch looks them up.
_FEW_MEMBERS = 32


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


def _stretches(ordered: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Of the stretches of equal values: a mask of their starts, the starts, and their lengths."""
    is_first = torch.ones_like(ordered, dtype=torch.bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    starts = is_first.nonzero()[:, 0]
    return is_first, starts, starts.diff(append=starts.new_full((1,), len(ordered)))


def _counted(tensor: torch.Tensor, dtype: DType) -> tuple[torch.Tensor, torch.Tensor]:
    ordered = sorted_tensor(tensor.reshape(-1), dtype, 0)
    _, starts, counts = _stretches(ordered)
    return ordered[starts], counts


def _unique(tensor: torch.Tensor, dtype: DType) -> tuple[torch.Tensor, ...]:
    flat = tensor.reshape(-1)
    order = sort_order(flat, dtype, 0)
    ordered = flat[order]
    is_first, starts, counts = _stretches(ordered)
    inverse = torch.empty_like(order).scatter_(0, order, is_first.long().cumsum(0) - 1)
    return ordered[starts], order[starts], inverse.reshape(tensor.shape), counts


@numpy_fallback
def unique_all(x: Any, /) -> UniqueAllResult:
    node = operand(x)
    tensors = record.run_now("unique", lambda t: _unique(t, node.dtype), [node])
    dtypes = (node.dtype, INDEX, INDEX, INDEX)
    return UniqueAllResult(*map(wrap, map(record.leaf, tensors, dtypes)))


@numpy_fallback
def unique_counts(x: Any, /) -> UniqueCountsResult:
    node = operand(x)
    tensors = record.run_now("unique", lambda t: _counted(t, node.dtype), [node])
    return UniqueCountsResult(*map(wrap, map(record.leaf, tensors, (node.dtype, INDEX))))


@numpy_fallback
def unique_inverse(x: Any, /) -> UniqueInverseResult:
    found = unique_all(operand(x))
    return UniqueInverseResult(found.values, found.inverse_indices)


@numpy_fallback
def unique_values(x: Any, /) -> Array:
    return unique_counts(operand(x)).values


@numpy_fallback
def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Array:
    elements, members = operand(x1), operand(x2)
    integers = elements.dtype.kind in "iu" and members.dtype.kind in "iu"
    # int64 and uint64 promote to float64, which would make distinct integers equal.
    mixed = integers and promoted(elements.dtype, members.dtype).kind == "f"
    nodes = [cast(elements, INDEX), cast(members, INDEX)] if mixed else common(elements, members)
    dtype = nodes[0].dtype
    has_few_on_cpu = wrap(members).size <= _FEW_MEMBERS and all(is_plain(wrap(x)) for x in nodes)

    def found(wanted: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
        if mixed:
            known = known[known >= 0]
        if has_few_on_cpu:
            values, table = to_numpy(wanted, dtype), to_numpy(known, dtype)
            return torch.from_numpy(np.asarray(np.isin(values, table, invert=invert, kind="sort")))
        if dtype.kind not in "iu" and dtype not in ("float32", "float64"):
            labels = _unique(torch.cat([wanted.reshape(-1), known.reshape(-1)]), dtype)[2]
            wanted, known = labels[: wanted.numel()].reshape(wanted.shape), labels[wanted.numel() :]
        return torch.isin(wanted, known, invert=invert)

    return wrap(computed("isin", found, nodes, np.dtype(bool)), scalar=False)
