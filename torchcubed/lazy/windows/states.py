"""The rows of the table of statistics as windows and scans use them, and slices of their states."""

from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.array import Array, node_of
from torchcubed.kernels.evaluate import evaluate
from torchcubed.lazy.aggregations.folds import Field, Fold, State
from torchcubed.lazy.aggregations.statistics import Statistic
from torchcubed.lazy.aggregations.table import TABLE, fold_of
from torchcubed.lazy.windows.boundaries import part

STATISTICS = tuple(name for name in TABLE if name not in ("count_nonzero", "first", "last"))
# A NaN makes these NaN, so they need no count where every window must be full.
_SPREAD_NAN = ("sum", "mean", "prod", "max", "min", "var", "std")


def window_fold(
    name: str, dtype: Any, size: int, min_count: int | None, ddof: float = 0, last: int = 0
) -> Fold:
    """A statistic of up to `size` floats, which is NaN unless `min_count` of them are not.

    With None for `min_count` there are always `size`, and any NaN makes the result NaN. A position
    is counted so that the last element's is `last`.
    """
    is_full = min_count is None and name in _SPREAD_NAN and ddof < size
    work = np.promote_types(dtype, "f4")
    statistic = Statistic(
        name,
        np.dtype(dtype),
        work if name in _SPREAD_NAN else np.dtype("f8"),
        skips=not is_full,
        ddof=ddof,
        min_count=0 if is_full else size if min_count is None else min_count,
        scarce=np.nan,
        total=work,
        size=size,
        is_full=is_full,
    )
    fold = fold_of(statistic)
    if not fold.takes_positions:
        return fold
    latest = name.endswith("_last")
    return Fold(
        partial(_lift_span, fold, statistic),
        partial(_merge_spans, fold, latest),
        partial(_position_in_span, fold, statistic, latest, last),
        (*fold.fields, Field("length", statistic.index_dtype)),
    )


def _lift_span(fold: Fold, statistic: Statistic, x: Any) -> State:
    """Windows overlap, so ranks count within a span of elements, whose length the state has too."""
    return fold.lift(x, 0) | dict.fromkeys(
        ("rank", "length"), np.ones_like(x, statistic.index_dtype)
    )


def _merge_spans(fold: Fold, latest: bool, a: State, b: State) -> State:
    if latest:
        b = b | {"rank": b["rank"] + a["length"]}
    else:
        a = a | {"rank": a["rank"] + b["length"]}
    return fold.merge(a, b) | {"length": a["length"] + b["length"]}


def _position_in_span(
    fold: Fold, statistic: Statistic, latest: bool, last: int, state: State
) -> Any:
    assert fold.finish is not None
    return fold.finish(state) + (last + 1 - (state["length"] if latest else statistic.size))


def part_of(state: State, axis: int, *key: Any) -> State:
    return {
        name: field if isinstance(field, int) else part(field, axis, *key)
        for name, field in state.items()
    }


def settled(state: State) -> State:
    """Evaluate the fields in one pass. Slicing them in turn would keep what they have in common."""
    evaluate(node_of(field) for field in state.values() if isinstance(field, Array))
    return state


def joined(states: list[State], axis: int) -> State:
    return {name: np.concatenate([each[name] for each in states], axis) for name in states[0]}


def shape_of(state: State) -> tuple[int, ...]:
    return next(each.shape for each in state.values() if not isinstance(each, int))
