"""Statistics that choose one member: the greatest, the least, the first or the last.

The state has the chosen value and its rank, and of equal values the higher rank wins. Among 5
elements the ranks are 5, 4, 3, 2, 1, or 1, 2, 3, 4, 5 where the last of equals is wanted. A rank
of 0 says that nothing was chosen. So states merge in any order, as chunks over several axes need.
"""

from functools import partial
from typing import Any

import numpy as np

from torchcubed import array_api
from torchcubed.lazy.aggregations.folds import Field, Fold, State
from torchcubed.lazy.aggregations.members import Members
from torchcubed.lazy.aggregations.statistics import Statistic
from torchcubed.lazy.aggregations.values import cast, is_nan, loser, only


def position(ufunc: np.ufunc, statistic: Statistic, *, last: bool = False) -> Fold:
    """Where the `np.maximum` or the `np.minimum` is. A NaN that is not skipped beats any number."""
    worst = loser(ufunc, statistic.source)
    return Fold(
        partial(_lift, statistic, worst, last),
        partial(_better, np.greater if ufunc is np.maximum else np.less, _nan_wins(statistic)),
        partial(_position, statistic, last),
        (Field("value", statistic.source, worst), Field("rank", statistic.index_dtype)),
        partial(_reduce_to_best, ufunc, statistic, worst, last),
        takes_positions=True,
        scratch=28,
    )


def end(statistic: Statistic, *, last: bool) -> Fold:
    return Fold(
        partial(_lift, statistic, 0, last),
        _higher,
        partial(_value, statistic),
        (Field("value", statistic.source), Field("rank", statistic.index_dtype)),
        partial(_reduce_to_end, statistic, last),
        takes_positions=True,
        scratch=18,
    )


def _nan_wins(statistic: Statistic) -> bool:
    return not statistic.drops_nan and statistic.source.kind not in "biu"


def _ranks(statistic: Statistic, last: bool, positions: Any) -> Any:
    return positions + 1 if last else statistic.size - positions


def _lift(statistic: Statistic, worst: Any, last: bool, x: Any, positions: Any) -> State:
    ranks, kept = _ranks(statistic, last, positions), statistic.kept(x)
    ranks = ranks if kept is None else array_api.asarray(kept) * ranks
    return {"value": statistic.filled(x, worst), "rank": ranks}


def _reduce_to_best(
    ufunc: np.ufunc, statistic: Statistic, worst: Any, last: bool, members: Members
) -> State:
    x = members.values
    best = members.reduce(ufunc, statistic.filled(x, worst), worst, x.dtype)
    hits = x == members.spread(best)
    if _nan_wins(statistic):
        hits = hits | is_nan(x)
    elif statistic.skips and statistic.missing is not None:
        hits = hits & statistic.present(x)
    # The CPU multiplies by a mask sooner than it chooses by one.
    ranks = array_api.asarray(hits) * _ranks(
        statistic, last, members.positions(statistic.index_dtype)
    )
    return {"value": best, "rank": members.reduce(np.maximum, ranks, 0, statistic.index_dtype)}


def _reduce_to_end(statistic: Statistic, last: bool, members: Members) -> State:
    value, at = members.end(statistic.kept(members.values), last=last)
    ranks = _ranks(statistic, last, cast(at, statistic.index_dtype))
    return {"value": value, "rank": only(at >= 0, ranks, 0)}


def _better(beats: np.ufunc, nan_wins: bool, a: State, b: State) -> State:
    old, new = a["value"], b["value"]
    is_better, is_tied = beats(new, old), new == old
    if nan_wins:
        old_nan, new_nan = is_nan(old), is_nan(new)
        is_better = np.where(old_nan | new_nan, np.logical_not(old_nan), is_better)
        is_tied = is_tied | (old_nan & new_nan)
    return _either(is_better | (is_tied & (b["rank"] > a["rank"])), a, b)


def _higher(a: State, b: State) -> State:
    return _either(b["rank"] > a["rank"], a, b)


def _either(takes_b: Any, a: State, b: State) -> State:
    return {name: np.where(takes_b, b[name], a[name]) for name in ("value", "rank")}


def _position(statistic: Statistic, last: bool, state: State) -> Any:
    at = state["rank"] - 1 if last else statistic.size - state["rank"]
    return _or_empty(statistic, state, at % statistic.period if statistic.period else at)


def _value(statistic: Statistic, state: State) -> Any:
    return _or_empty(statistic, state, state["value"])


def _or_empty(statistic: Statistic, state: State, result: Any) -> Any:
    is_chosen = None if statistic.empty is None else state["rank"] > 0
    return only(is_chosen, cast(result, statistic.dtype), statistic.empty)
