"""Means and variances, in one pass and with no loss from a large mean.

A variance's state is a count, a mean, and the sum of the squared distances from that mean. Near
1e14 a double's last digit is 0.016, so the mean of doubles is kept in two parts, `mean + offset`.
"""

import functools
import math
import operator
from functools import partial
from typing import Any

import numpy as np

from torchcubed.lazy.aggregations.folds import (
    Field,
    Fold,
    Pooling,
    State,
    beside,
    by_ufunc,
    count_of_each,
    counter,
)
from torchcubed.lazy.aggregations.members import Members
from torchcubed.lazy.aggregations.statistics import Statistic
from torchcubed.lazy.aggregations.values import DType, cast, is_inexact, only, widened

_SINGLE, _DOUBLE = np.dtype("float32"), np.dtype("float64")
_added = partial(functools.reduce, operator.add)


def mean(statistic: Statistic) -> Fold:
    fold = by_ufunc(np.add, 0, statistic._replace(dtype=statistic.total))
    if statistic.is_full:
        return fold._replace(finish=partial(_mean_of_all, statistic.size))
    return beside(fold, counter(statistic))._replace(finish=_mean_of_counted)


def _mean_of_all(size: int, state: State) -> Any:
    return state["value"] / size


def _mean_of_counted(state: State) -> Any:
    return state["value"] / state["count"]


def spread(statistic: Statistic, *, takes_root: bool) -> Fold:
    narrow = _dtype_of_distances(statistic)
    wide = widened(narrow)
    parts = ("mean", "offset") if narrow == wide else ("mean",)
    return Fold(
        partial(_lift, statistic, wide, narrow == wide),
        _merge,
        partial(_finish, statistic, takes_root),
        (
            Field("count", statistic.tally),
            *(Field(name, wide) for name in parts),
            Field("squares", _real(wide)),
        ),
        partial(_reduce, statistic, narrow),
        pooling=Pooling(partial(_lift_sample, statistic, wide), partial(_pooled, narrow == wide)),
        scratch=32,
    )


def _dtype_of_distances(statistic: Statistic) -> DType:
    """Single precision is enough for the distances from a centre that lies among the data."""
    dtypes = (statistic.source, statistic.dtype)
    if not all(map(is_inexact, dtypes)):
        return widened(statistic.source) if is_inexact(statistic.source) else _DOUBLE
    return np.result_type(*(_SINGLE if each.itemsize < 4 else each for each in dtypes))


def _real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def _product(a: Any, b: Any) -> Any:
    """The real part of `a * conj(b)`."""
    return a.real * b.real + a.imag * b.imag if a.dtype.kind == "c" else a * b


def _lift(statistic: Statistic, wide: DType, has_offset: bool, x: Any) -> State:
    mean = cast(statistic.filled(x, 0), wide)
    # An infinity's distance from itself is NaN, as NumPy's variance then is.
    distance = mean - mean
    squares = _product(distance, distance) if wide.kind == "c" else distance
    state = {"count": count_of_each(statistic, x), "mean": mean, "squares": squares}
    return state | {"offset": np.zeros_like(mean)} if has_offset else state


def _reduce(statistic: Statistic, narrow: DType, members: Members) -> State:
    wide, x = widened(narrow), cast(members.values, narrow)

    def total(terms: Any, dtype: DType) -> Any:
        terms = only(members.mask, statistic.filled(terms, 0), 0)
        return cast(members.reduce(np.add, terms, 0, dtype), widened(dtype))

    count = members.count(statistic)
    divisor = np.maximum(count, 1)
    centre = cast(total(x, wide) / divisor, narrow)
    distances = x - members.spread(centre)
    # The distances make good the rounding of the centre. With an infinite term the offset is NaN,
    # as the variance then has to be.
    offset = total(distances, narrow) / divisor + (centre - centre)
    squares = total(_product(distances, distances), _real(narrow))
    mean = {"mean": centre, "offset": offset} if narrow == wide else {"mean": centre + offset}
    return mean | {"count": count, "squares": squares - count * _product(offset, offset)}


def merged_mean(a: State, b: State, mean: str = "mean", offset: str = "offset") -> tuple[Any, ...]:
    """The pairwise update of Chan, Golub and LeVeque, for the mean in the fields of these names.

    Returns those fields for both states together, the gap between their means, and that gap times
    its weight. A sum of squares, or of products with another variable, grows by gap * weighted gap.
    """
    share = cast(b["count"], _DOUBLE) / np.maximum(a["count"] + b["count"], 1)
    if offset in a:
        centre = np.where(a["count"] > 0, a[mean], b[mean])
        gap = (b[mean] - centre) + (b[offset] - a[offset])
        fields = {mean: centre, offset: a[offset] + (shift := gap * share)}
    else:
        gap = b[mean] - a[mean]
        fields = {mean: a[mean] + (shift := gap * share)}
    return fields, gap, shift * a["count"]


def _merge(a: State, b: State) -> State:
    fields, gap, weighted = merged_mean(a, b)
    squares = a["squares"] + b["squares"] + _product(gap, weighted)
    return fields | {"count": a["count"] + b["count"], "squares": squares}


def _lift_sample(statistic: Statistic, wide: DType, x: Any) -> State:
    """For `_pooled`. Fields that are zero are left out, and a count that never varies is an int."""
    count = cast(statistic.present(x), _DOUBLE) if statistic.counts_present else 1
    return {"mean": cast(statistic.filled(x, 0), wide), "count": count}


def _pooled(has_offset: bool, states: list[State]) -> State:
    """`_reduce` for a few states side by side, at half the work of merging them in pairs."""
    count = _added(each["count"] for each in states)
    divisor = count if isinstance(count, int) else np.maximum(count, 1)
    # A single sample that was skipped is zero already.
    totals = (
        each["count"] * each["mean"] if "squares" in each else each["mean"] for each in states
    )
    state = {"count": count, "mean": _added(totals) / divisor}
    terms, residues = [each["squares"] for each in states if "squares" in each], []
    for each in states:
        gap = each["mean"] - state["mean"]
        gap = gap + each["offset"] if "offset" in each else gap
        is_one = isinstance(each["count"], int) and each["count"] == 1
        residues.append(gap if is_one else each["count"] * gap)
        terms.append(residues[-1] * gap)
    if not has_offset:
        return state | {"squares": _added(terms)}
    residue = _added(residues)
    offset = residue / divisor
    return state | {"offset": offset, "squares": _added(terms) - residue * offset}


def _finish(statistic: Statistic, takes_root: bool, state: State) -> Any:
    """With no degrees of freedom, NumPy's `var` divides by zero, and its `nanvar` gives NaN."""
    count, lacking = state["count"], math.nan if statistic.drops_nan else 0.0
    if isinstance(count, int):
        freedom: Any = count - statistic.ddof if count > statistic.ddof else lacking
    else:
        freedom = cast(count, _DOUBLE) - float(statistic.ddof)
        freedom = np.where(freedom > 0, freedom, lacking)
    variance = np.maximum(state["squares"], 0.0) / freedom
    return np.sqrt(variance) if takes_root else variance
