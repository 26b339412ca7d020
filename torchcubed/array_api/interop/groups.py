"""flox's grouped reductions on an Array.

NumPy's protocols cannot keep these on torch: one of flox's engines reduces into a NumPy array of
its own, and the other builds a label for every element of the chunk. So the function that picks
the engine is wrapped, and it is as before for every other kind of array.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import torchcubed.array_api as api
from torchcubed.array_api.array import Array, device_of, node_of, wrap
from torchcubed.array_api.interop.fallback import on_host
from torchcubed.array_api.interop.reductions import count_true, has_nan
from torchcubed.array_api.operands import computed, operand
from torchcubed.array_api.reduce import working_dtype
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import torch_holds
from torchcubed.kernels import record
from torchcubed.kernels.node import Node

_TOTALS = ("sum", "nansum", "prod", "nanprod")
_PLAIN = ("max", "min", "nanmax", "nanmin", "all", "any")
_AVERAGES = ("mean", "nanmean", "median", "nanmedian")
# Beyond this many pieces, one gather puts the groups in order sooner than slices do.
_MOST_PIECES = 32
# Longer groups are summed before they join a running total, which is quicker and more accurate.
_LONGEST_ADDED_SINGLY = 4


def serve_flox() -> None:
    """Wrap flox's `generic_aggregate`, if flox has been imported."""
    for name in ("flox.aggregations", "flox.core"):
        module: Any = sys.modules.get(name)
        original = getattr(module, "generic_aggregate", None)
        if original is not None and not isinstance(original, partial):
            module.generic_aggregate = partial(_aggregate, original)


def _aggregate(original: Callable[..., Any], group_idx: Any, array: Any, **options: Any) -> Any:
    if type(array) is Array and array.size and np.shape(group_idx) == array.shape[-1:]:
        known = options.keys() == {"engine", "func", "axis", "size", "fill_value", "dtype"}
        if known and options["axis"] == -1 and _serves(**options):
            return _grouped(np.asarray(on_host(group_idx)), array, **options)
    return original(group_idx, array, **options)


def _serves(func: str, size: Any, fill_value: Any, dtype: Any, **_: Any) -> bool:
    if size is None or dtype is None or not torch_holds(np.dtype(dtype)):
        return False
    if not isinstance(fill_value, int | float | complex | np.number | np.bool_):
        return False
    # With other fill values, flox's engines disagree about a group that holds only NaN.
    if func == "nanlen":
        return fill_value == 0
    return fill_value != fill_value if func in _AVERAGES else func in _TOTALS + _PLAIN


def _grouped(
    labels: np.ndarray, array: Array, func: str, size: int, fill_value: Any, dtype: Any, **_: Any
) -> Array:
    rows = api.moveaxis(array, -1, 0)
    groups, stacks = map(list, zip(*_by_length(labels, rows), strict=True))
    parts = [_reduced(func, stack, fill_value, dtype) for stack in stacks]
    groups.append(np.setdiff1d(np.arange(size), labels))
    parts.append(api.full_like(parts[0], fill_value, shape=(len(groups[-1]), *rows.shape[1:])))
    return api.astype(api.moveaxis(_in_order(parts, groups), 0, -1), dtype)


def _by_length(labels: np.ndarray, rows: Array) -> Iterator[tuple[np.ndarray, Array]]:
    """Groups of equal length, so that one reduction serves them: their labels and their rows."""
    order, lengths = np.argsort(labels, kind="stable"), np.bincount(labels)
    starts = np.cumsum(lengths) - lengths
    for length in np.unique(lengths[lengths > 0]):
        members = order[starts[lengths == length, None] + np.arange(length)]
        members = members[np.argsort(members[:, 0])]
        yield labels[members[:, 0]], _gathered(rows, members)


def _gathered(rows: Array, members: np.ndarray) -> Array:
    """`rows[members]`, with no copy if the members are evenly spaced, as in most calendars."""
    gaps = [np.unique(np.diff(members, axis=axis)) for axis in (0, 1)]
    # On XLA, `as_strided` loses the offset of a slice.
    if any(len(each) > 1 for each in gaps) or device_of(rows) != CPU:
        return rows[members]

    def strided(tensor: torch.Tensor) -> torch.Tensor:
        steps = [int(each.sum()) * tensor.stride(0) for each in gaps]
        shape, first = (*members.shape, *tensor.shape[1:]), tensor[int(members[0, 0]) :]
        return first.as_strided(shape, (*steps, *tensor.stride()[1:]))

    return wrap(computed("getitem", strided, [node_of(rows)], rows.dtype, computes=False))


def _reduced(func: str, groups: Array, fill_value: Any, dtype: Any) -> Array:
    if func == "nanlen":
        if has_nan(groups):
            return count_true(groups == groups, 1, keepdims=False)
        return api.full_like(groups[:, 0], groups.shape[1], dtype="int64")
    typed = {"dtype": dtype} if func in _TOTALS else {}
    result = api.astype(getattr(np, func)(groups, axis=1, **typed), dtype)
    if func in ("nanmax", "nanmin") and has_nan(result):
        return api.where(result == result, result, api.asarray(fill_value, dtype=dtype))
    return result


def _in_order(parts: list[Array], groups: list[np.ndarray]) -> Array:
    """The rows of all parts, sorted by the groups that they belong to."""
    sources = np.argsort(np.concatenate(groups))
    ends = np.cumsum([len(each) for each in groups])
    owners = np.searchsorted(ends, sources, "right")
    cuts = np.flatnonzero((np.diff(sources) != 1) | (np.diff(owners) != 0)) + 1
    if len(cuts) >= _MOST_PIECES:
        return api.concat(parts)[sources]
    pieces = []
    for run, owner in zip(np.split(sources, cuts), owners[[0, *cuts]], strict=True):
        first = run[0] - ends[owner] + len(groups[owner])
        pieces.append(parts[owner][first : first + len(run)])
    return api.concat(pieces)


class GroupTotal:
    """A running "sum", "nansum" or "nanlen" of each group, added to in place chunk by chunk."""

    def __init__(self, func: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._func, self._shape, self._dtype = func, shape, dtype
        self._total: Node | None = None
        # Rows that are known to hold no NaN are counted on the host.
        self._lengths = np.zeros(shape[0], dtype)

    def add(self, labels: np.ndarray, rows: Array, *, has_gaps: bool) -> None:
        lengths = np.bincount(labels, minlength=self._shape[0])
        if self._func == "nanlen" and not has_gaps:
            self._lengths += lengths.astype(self._dtype)
            return
        func, work = self._func if has_gaps else "sum", working_dtype(self._dtype)
        short = lengths.max() <= _LONGEST_ADDED_SINGLY
        for groups, stack in [(labels, rows[:, None])] if short else _by_length(labels, rows):
            terms = node_of(api.astype(_reduced(func, stack, 0, work), work))
            if self._total is None:
                self._total = computed("zeros", lambda t: t.new_zeros(self._shape), [terms], work)
            nodes = [self._total, operand(groups.astype("int64"), terms.device), terms]
            added = record.run_now("index_add", lambda t, *more: t.index_add_(0, *more), nodes)
            self._total = record.leaf(added, work)

    def result(self) -> Array:
        lengths = api.asarray(self._lengths.reshape(-1, *[1] * (len(self._shape) - 1)))
        if self._total is None:
            return api.broadcast_to(lengths, self._shape)
        total = api.astype(wrap(self._total), self._dtype)
        return total + lengths if self._lengths.any() else total
