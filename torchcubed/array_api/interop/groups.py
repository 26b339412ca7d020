"""flox's grouped reductions on an Array.

NumPy's protocols cannot keep these on torch: one of flox's engines reduces into a NumPy array of
its own, and the other builds a label for every element of the chunk. So the function that picks
the engine is wrapped, and it is as before for every other kind of array.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import torchcubed.array_api as api
from torchcubed.array_api.array import Array
from torchcubed.array_api.grouping import gathered, members_by_length
from torchcubed.array_api.interop.fallback import on_host
from torchcubed.array_api.interop.reductions import count_true, has_nan
from torchcubed.devices.dtypes import torch_holds

_TOTALS = ("sum", "nansum", "prod", "nanprod")
_PLAIN = ("max", "min", "nanmax", "nanmin", "all", "any")
_AVERAGES = ("mean", "nanmean", "median", "nanmedian")
# Beyond this many pieces, one gather puts the groups in order sooner than slices do.
_MOST_PIECES = 32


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
    groups, members = map(list, zip(*members_by_length(labels), strict=True))
    parts = [_reduced(func, gathered(rows, each), fill_value, dtype) for each in members]
    groups.append(np.setdiff1d(np.arange(size), labels))
    parts.append(api.full_like(parts[0], fill_value, shape=(len(groups[-1]), *rows.shape[1:])))
    return api.astype(api.moveaxis(_in_order(parts, groups), 0, -1), dtype)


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
