"""Statistics as states that merge, which scans, rolling windows and coarsening all share."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from torchcubed.array_api.array import Array, node_of
from torchcubed.kernels.evaluate import evaluate
from torchcubed.lazy.windows.boundaries import part

State = dict[str, Any]


class Fold(NamedTuple):
    # The state of each element alone.
    lift: Callable[..., State]
    # Pointwise and associative. The earlier state comes first.
    merge: Callable[[State, State], State]
    # With None the state is the result.
    finish: Callable[[State], Any] | None
    fields: tuple[tuple[str, Any], ...]
    # The ufunc whose `accumulate` and `reduce` do for every field what repeated merging does.
    ufunc: Any = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(list(self.fields))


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
    return next(iter(state.values())).shape


def without_nan(x: Any, value: Any) -> Any:
    return np.where(x != x, value, x)


def ufunc_fold(ufunc: np.ufunc, dtype: Any, work: Any, nan_as: Any = None) -> Fold:
    """Merging by a ufunc in the dtype `work`, after a cast to `dtype`."""
    lift = partial(_lift_value, np.dtype(dtype), np.dtype(work), nan_as)
    return Fold(lift, partial(_merge_fields, ufunc), _value, (("value", work),), ufunc)


def _lift_value(dtype: Any, work: Any, nan_as: Any, x: Any) -> State:
    if nan_as is not None and x.dtype.kind in "fc":
        x = without_nan(x, nan_as)
    return {"value": x.astype(dtype, copy=False).astype(work, copy=False)}


def _merge_fields(ufunc: np.ufunc, a: State, b: State) -> State:
    return {name: ufunc(a[name], b[name]) for name in a}


def _value(state: State) -> Any:
    return state["value"]


def product_fold(dtype: Any, nan_as: Any = None) -> Fold:
    """A product of real floats, in which a zero or an infinity stays one, as it does in order.

    Later factors may overflow among themselves, so they also keep the product of their signs.
    """
    lift = partial(_lift_factor, np.dtype(dtype), nan_as)
    return Fold(lift, _merge_factors, _value, (("value", "f8"), ("sign", "f4")))


def _lift_factor(dtype: Any, nan_as: Any, x: Any) -> State:
    value = _lift_value(dtype, "f8", nan_as, x)["value"]
    is_plain = np.isfinite(value) & (value != 0)
    sign: Any = np.where(is_plain, np.sign(value), value)
    return {"value": value, "sign": sign.astype("f4")}


def _merge_factors(a: State, b: State) -> State:
    is_stuck = (a["value"] == 0) | np.isinf(a["value"])
    value = a["value"] * np.where(is_stuck, b["sign"], b["value"])
    return {"value": value, "sign": a["sign"] * b["sign"]}


def statistic(
    name: str, dtype: Any, size: int, min_count: int | None, ddof: float = 0, last: int = 0
) -> Fold:
    """A statistic of up to `size` floats, which is NaN unless `min_count` of them are not.

    With None for `min_count` there are always `size`, and any NaN makes the result NaN. A position
    is counted so that the last element's is `last`.
    """
    work = np.promote_types(dtype, "f4")
    counter = np.dtype("f4" if size <= 1 << 24 else "f8")
    if name in ("var", "std"):
        finish = partial(_spread, name == "std", ddof, size if min_count is None else min_count)
        fields = (("count", counter), ("mean", "f8"), ("squares", "f8"))
        return Fold(partial(_lift_moments, counter), _merge_moments, finish, fields)
    if name in _PREFERENCES:
        fold = Fold(
            partial(_lift_position, work, -np.inf if "max" in name else np.inf),
            partial(_merge_positions, _PREFERENCES[name]),
            partial(_position, last),
            (("value", work), ("age", "f8"), ("length", "f8")),
        )
        min_count = size if min_count is None else min_count
    elif name in ("any", "all"):
        fold = ufunc_fold(
            np.logical_or if name == "any" else np.logical_and, "?", "?", name == "all"
        )
        min_count = size if min_count is None else min_count
    elif name == "count":
        fold = ufunc_fold(np.add, counter, counter)._replace(lift=partial(_lift_count, counter))
        return fold._replace(finish=partial(_count, size if min_count is None else min_count))
    elif name == "prod" and work.kind == "f":
        fold = product_fold(work, None if min_count is None else 1)
    else:
        ufunc, identity = _UFUNCS[name]
        fold = ufunc_fold(ufunc, work, work, None if min_count is None else identity)
    if min_count is None:
        return fold._replace(finish=partial(_mean, size)) if name == "mean" else fold
    return Fold(
        partial(_lift_counted, fold.lift, counter),
        partial(_merge_counted, fold.merge),
        partial(_finish_counted, fold.finish, min_count, name == "mean"),
        (*fold.fields, ("count", counter)),
        np.add if fold.ufunc is np.add else None,
    )


_UFUNCS: dict[str, tuple[np.ufunc, float]] = {
    "sum": (np.add, 0),
    "mean": (np.add, 0),
    "prod": (np.multiply, 1),
    "max": (np.maximum, -np.inf),
    "min": (np.minimum, np.inf),
}
# Whether the later of two values wins. The names that end in "_last" give it a tie.
_PREFERENCES = {
    "argmax": np.greater,
    "argmin": np.less,
    "argmax_last": np.greater_equal,
    "argmin_last": np.less_equal,
}
STATISTICS = (*_UFUNCS, *_PREFERENCES, "var", "std", "count", "any", "all")


def _mean(size: int, state: State) -> Any:
    return state["value"] / size


def _lift_count(counter: Any, x: Any) -> State:
    return {"value": (x == x).astype(counter)}


def _count(min_count: int, state: State) -> Any:
    return np.where(state["value"] >= min_count, state["value"], np.nan)


def _lift_counted(lift: Callable[..., State], counter: Any, x: Any) -> State:
    return lift(x) | {"count": (x == x).astype(counter)}


def _merge_counted(merge: Callable[..., State], a: State, b: State) -> State:
    values = ({name: each[name] for name in each if name != "count"} for each in (a, b))
    return merge(*values) | {"count": a["count"] + b["count"]}


def _finish_counted(finish: Any, min_count: int, divides: bool, state: State) -> Any:
    value = finish(state) / state["count"] if divides else finish(state)
    if min_count <= divides:  # the mean of nothing is NaN already
        return value
    return np.where(state["count"] >= min_count, value, np.nan)


def _lift_moments(counter: Any, x: Any) -> State:
    mean = without_nan(x, 0).astype("f8")
    # An infinity's deviation from itself is NaN, as NumPy's variance then is.
    return {"count": (x == x).astype(counter), "mean": mean, "squares": mean - mean}


def _merge_moments(a: State, b: State) -> State:
    count, gap = a["count"] + b["count"], b["mean"] - a["mean"]
    shift = gap * (b["count"].astype("f8") / np.maximum(count, 1))
    squares = a["squares"] + b["squares"] + gap * a["count"] * shift
    return {"count": count, "mean": a["mean"] + shift, "squares": squares}


def _spread(takes_root: bool, ddof: float, min_count: int, state: State) -> Any:
    if isinstance(count := state["count"], int):
        variance = state["squares"] / (
            count - ddof if count > ddof and count >= min_count else np.nan
        )
        return np.sqrt(variance) if takes_root else variance
    count = count.astype("f8")
    variance = np.where(
        (count >= min_count) & (count > ddof), state["squares"] / (count - ddof), np.nan
    )
    return np.sqrt(variance) if takes_root else variance


def lift_samples(skips_nan: bool, x: Any) -> State:
    """The state of each element for `pooled`. A count that is the same everywhere is a number."""
    if not skips_nan:
        return {"mean": x.astype("f8"), "count": 1}
    return {"mean": without_nan(x, 0).astype("f8"), "count": (x == x).astype("f8")}


def pooled(states: list[State]) -> State:
    """Merge many means and sums of squares at once, for half the work of merging them in pairs."""
    count = reduce(operator.add, (each["count"] for each in states))
    total = reduce(
        operator.add,
        (_weighted(each, each["mean"]) if "squares" in each else each["mean"] for each in states),
    )
    mean = total / (count if isinstance(count, int) else np.maximum(count, 1))
    terms = [each["squares"] for each in states if "squares" in each]
    terms += [_weighted(each, gap := each["mean"] - mean) * gap for each in states]
    return {"mean": mean, "squares": reduce(operator.add, terms), "count": count}


def _weighted(state: State, x: Any) -> Any:
    return x if isinstance(state["count"], int) and state["count"] == 1 else state["count"] * x


def _lift_position(work: Any, loser: float, x: Any) -> State:
    value = without_nan(x.astype(work, copy=False), loser)
    return {"value": value, "age": np.zeros_like(x, "f8"), "length": np.ones_like(x, "f8")}


def _merge_positions(wins: np.ufunc, a: State, b: State) -> State:
    later = wins(b["value"], a["value"])
    return {
        "value": np.where(later, b["value"], a["value"]),
        "age": np.where(later, b["age"], a["age"] + b["length"]),
        "length": a["length"] + b["length"],
    }


def _position(last: int, state: State) -> Any:
    return last - state["age"]
