"""The grouped reductions whose state has a fixed size, each as (start, merge, finish)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed import array_api
from torchcubed.array_api.grouping import is_known_to_lack_nan
from torchcubed.lazy.groups.members import Members, indices_along

DType = np.dtype[Any]
State = dict[str, Any]
# For each field of a state: its dtype, and its value for a group with no members.
Fields = dict[str, tuple[DType, Any]]

BOOL, POSITION, DOUBLE = np.dtype(bool), np.dtype("int64"), np.dtype("float64")
SINGLE, _EXACT_IN_SINGLE = np.dtype("float32"), 1 << 24
_NOWHERE = np.iinfo(POSITION).max


class Request(NamedTuple):
    name: str  # a key of `ROWS`, or of `holistic.FUNCTIONS`
    skips: bool  # whether it leaves out missing values
    dtype: DType  # of the result
    # The result of a group with no members, and of one with fewer values than `min_count`.
    empty: Any
    min_count: int = 0
    scarce: Any = None
    # The integer that stands for NaT.
    missing: int | None = None
    ddof: float = 0
    q: Any = None


class Kind(NamedTuple):
    """A request, and what the plan has chosen for it."""

    request: Request
    source: DType
    total: DType
    tally: DType  # of counts
    last_length: int  # of the reduced axes

    def present(self, x: Any) -> Any:
        """Which values are not missing, or None if none can be."""
        if self.request.missing is not None:
            return x != self.request.missing
        return x == x if x.dtype.kind in "fc" else None

    def kept(self, x: Any) -> Any:
        return self.present(x) if self.request.skips else None


class Row(NamedTuple):
    fields: Callable[[Kind], Fields]
    start: Callable[[Kind, Members], State]
    merge: Callable[[State, State], State]
    finish: Callable[[Kind, State], Any]
    # Bytes for each element of a chunk, beside a copy of it.
    scratch: int = 9


def counted(kind: Kind, members: Members, mask: Any) -> Any:
    if mask is None:
        return members.lengths(kind.tally)
    if mask.shape[members.axis] <= _EXACT_IN_SINGLE:  # the CPU adds floats sooner than booleans
        return members.reduce("add", mask.astype(SINGLE), 0, SINGLE).astype(kind.tally)
    return members.reduce("add", mask, 0, kind.tally)


def _only(mask: Any, x: Any, otherwise: Any) -> Any:
    return x if mask is None else np.where(mask, x, np.array(otherwise, x.dtype)[()])


def _begins_without_nan(members: Members) -> bool:
    """A map with gaps, such as land in an ocean field, shows in a chunk's first slice already."""
    x, leading = members.values, max(members.axis, 0) + 1
    return is_known_to_lack_nan(x[(slice(1),) * leading])


def _value(kind: Kind, state: State) -> Any:
    return state["value"]


def _merged_by(name: str, a: State, b: State) -> State:
    return {"value": getattr(np, name)(a["value"], b["value"])}


def _total_row(name: str, identity: int, *, averages: bool = False) -> Row:
    def fields(kind: Kind) -> Fields:
        return {"value": (kind.total, identity)} | ({"count": (kind.tally, 0)} if averages else {})

    def start(kind: Kind, members: Members) -> State:
        x = members.values
        if x.dtype.kind == "f" and kind.total.kind == "f" and _begins_without_nan(members):
            # Most chunks have no NaN, and their totals show that far sooner than a mask would.
            total = members.reduce(name, x, identity, kind.total)
            if is_known_to_lack_nan(total):
                return {"value": total, "count": members.lengths(kind.tally)}
        kept = kind.kept(x)
        state = {"value": members.reduce(name, _only(kept, x, identity), identity, kind.total)}
        if averages and kept is not None:
            state["count"] = counted(kind, members, kept)
        return state

    def mean(kind: Kind, state: State) -> Any:
        return state["value"] / state["count"].astype(np.finfo(kind.total).dtype)

    return Row(fields, start, partial(_merged_by, name), mean if averages else _value)


def _limit(name: str, dtype: DType) -> Any:
    if dtype.kind == "b":
        return name == "minimum"
    least, most = (-math.inf, math.inf)
    if dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return most if name == "minimum" else least


def _extreme(name: str, kind: Kind, members: Members) -> State:
    x, limit = members.values, _limit(name, kind.source)
    if kind.request.skips and x.dtype.kind == "f" and _begins_without_nan(members):
        best = members.reduce(name, x, limit, x.dtype)
        if is_known_to_lack_nan(best):
            return {"value": best, "count": members.lengths(kind.tally)}
    return {"value": members.reduce(name, _only(kind.kept(x), x, limit), limit, x.dtype)}


def _extreme_row(name: str) -> Row:
    def fields(kind: Kind) -> Fields:
        return {"value": (kind.source, _limit(name, kind.source))}

    return Row(fields, partial(_extreme, name), partial(_merged_by, name), _value)


def _truth_row(name: str) -> Row:
    identity = _limit(name, BOOL)
    return Row(
        lambda _: {"value": (BOOL, identity)},
        lambda _, members: {"value": members.reduce(name, members.values != 0, identity, BOOL)},
        partial(_merged_by, name),
        _value,
    )


def _moment_fields(kind: Kind) -> Fields:
    mean = np.promote_types(kind.source, DOUBLE)
    return {"count": (kind.tally, 0), "mean": (mean, 0), "squares": (DOUBLE, 0)}


def _squared(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def _moments(kind: Kind, members: Members) -> State:
    kept, wide = kind.kept(members.values), np.promote_types(kind.source, DOUBLE)
    x, count = members.values.astype(wide), counted(kind, members, kept)
    mean = members.reduce("add", _only(kept, x, 0), 0, wide) / np.maximum(count, 1)
    squares = members.reduce("add", _only(kept, _squared(x - members.spread(mean)), 0), 0, DOUBLE)
    is_complete = kept is not None or kind.source.kind not in "fc"
    return {"mean": mean, "squares": squares} | ({"count": count} if is_complete else {})


def _merged_moments(a: State, b: State) -> State:
    share = b["count"] / np.maximum(a["count"] + b["count"], 1)
    gap = b["mean"] - a["mean"]
    between = _squared(gap * np.sqrt(a["count"] * share))
    return {"mean": a["mean"] + gap * share, "squares": a["squares"] + b["squares"] + between}


def _variance(kind: Kind, state: State) -> Any:
    freedom = state["count"] - float(kind.request.ddof)
    return np.where(freedom < 0, math.nan, state["squares"] / freedom)


def _chosen(members: Members, eligible: Any, *, last: bool = False) -> State:
    """Each group's first or last eligible member. A last one's position is negated."""
    x, length = members.values, members.values.shape[members.axis]
    order, none = indices_along(members.axis, x), -1 if last else length
    at = members.reduce(
        "maximum" if last else "minimum", _only(eligible, order, none), none, POSITION
    )
    inside = np.clip(at, 0, length - 1)
    position = members.pick(
        array_api.asarray(-members.positions if last else members.positions), inside
    )
    return {"value": members.pick(x, inside), "position": np.where(at == none, _NOWHERE, position)}


def _chosen_fields(kind: Kind) -> Fields:
    return {"value": (kind.source, 0), "position": (POSITION, _NOWHERE)}


def _earlier(a: State, b: State) -> State:
    return _either(b["position"] < a["position"], a, b)


def _either(takes_b: Any, a: State, b: State) -> State:
    return {name: np.where(takes_b, b[name], a[name]) for name in ("value", "position")}


def _or_empty(kind: Kind, state: State, result: Any) -> Any:
    return _only(
        state["position"] != _NOWHERE, result.astype(kind.request.dtype), kind.request.empty
    )


def _end_row(*, last: bool) -> Row:
    return Row(
        _chosen_fields,
        lambda kind, members: _chosen(members, kind.kept(members.values), last=last),
        _earlier,
        lambda kind, state: _or_empty(kind, state, state["value"]),
        scratch=18,
    )


def _position_row(name: str, beats: Any) -> Row:
    def start(kind: Kind, members: Members) -> State:
        x = members.values
        eligible = x == members.spread(_extreme(name, kind, members)["value"])
        kept = kind.kept(x)
        return _chosen(members, eligible | (x != x) if kept is None else eligible & kept)

    def merge(a: State, b: State) -> State:
        x, y = a["value"], b["value"]
        ties = (x == y) | ((x != x) & (y != y))
        wins = np.where(ties, b["position"] < a["position"], beats(y, x) | (y != y))
        return _either((b["position"] != _NOWHERE) & (wins | (a["position"] == _NOWHERE)), a, b)

    def finish(kind: Kind, state: State) -> Any:
        return _or_empty(kind, state, state["position"] % kind.last_length)

    return Row(_chosen_fields, start, merge, finish, scratch=28)


# A field "count" holds the number of values that are not missing. `streaming` adds it to a state
# that lacks it, and merges it.
ROWS = {
    "sum": _total_row("add", 0),
    "prod": _total_row("multiply", 1),
    "mean": _total_row("add", 0, averages=True),
    "count": Row(
        lambda kind: {"count": (kind.tally, 0)},
        lambda kind, members: {},
        lambda a, b: {},
        lambda kind, state: state["count"],
    ),
    "max": _extreme_row("maximum"),
    "min": _extreme_row("minimum"),
    "any": _truth_row("maximum"),
    "all": _truth_row("minimum"),
    "var": Row(_moment_fields, _moments, _merged_moments, _variance, scratch=32),
    "std": Row(_moment_fields, _moments, _merged_moments, lambda *a: np.sqrt(_variance(*a)), 32),
    "first": _end_row(last=False),
    "last": _end_row(last=True),
    "argmax": _position_row("maximum", np.greater),
    "argmin": _position_row("minimum", np.less),
}
