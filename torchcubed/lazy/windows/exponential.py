"""Exponentially weighted moving statistics, as scans of decaying sums."""

from functools import partial
from typing import Any

import numpy as np

from torchcubed.lazy.aggregations.folds import Fold, State
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.windows.carries import scan

# Each statistic's sums, named after their factors. "x" is the first array, and "y" the last.
_SUMS = {
    "sum": ("x",),
    "mean": ("x",),
    "var": ("x", "y", "xy"),
    "std": ("x", "y", "xy"),
    "cov": ("x", "y", "xy"),
    "corr": ("x", "y", "xy", "xx", "yy"),
}


def rolling_exp(name: str, *arrays: Any, alpha: float, axis: int, min_weight: float = 0) -> Lazy:
    """A statistic in which each step back weighs `1 - alpha` times as much, skipping NaN."""
    dtype = np.result_type(*(x.dtype for x in arrays), "f4")
    fields = ("decay", "count", "weight", "squared_weight", *_SUMS[name])
    fold = Fold(
        partial(_lift, _SUMS[name], 1 - alpha),
        _merge,
        partial(_finish, name, alpha, min_weight),
        tuple((field, "f8") for field in fields),
    )
    return scan(f"rolling_exp {name}", fold, *arrays, axis=axis, dtype=dtype)


def _lift(sums: tuple[str, ...], decay: float, *chunks: Any) -> State:
    is_number = (chunks[0] == chunks[0]) & (chunks[-1] == chunks[-1])
    factors = {k: np.where(is_number, chunks[i].astype("f8"), 0) for k, i in (("x", 0), ("y", -1))}
    weight = is_number.astype("f8")
    state = dict.fromkeys(("count", "weight", "squared_weight"), weight)
    for name in sums:
        state[name] = factors[name] if name in factors else factors[name[0]] * factors[name[1]]
    return state | {"decay": np.full_like(weight, decay)}


def _merge(a: State, b: State) -> State:
    decay = b["decay"]
    kept = {"count": 1, "squared_weight": decay * decay}
    sums = {name: a[name] * kept.get(name, decay) + b[name] for name in a if name != "decay"}
    return sums | {"decay": a["decay"] * decay}


def _finish(name: str, alpha: float, min_weight: float, state: State) -> Any:
    weight = state["weight"]
    is_defined = (alpha * weight >= min_weight) & (state["count"] > 0)

    def moment(pair: str) -> Any:
        return state[pair] - state[pair[0]] * state[pair[1]] / weight

    if name in ("sum", "mean"):
        return np.where(is_defined, state["x"] if name == "sum" else state["x"] / weight, np.nan)
    freedom = weight - state["squared_weight"] / weight
    divisor = np.sqrt(moment("xx") * moment("yy")) if name == "corr" else freedom
    is_defined = is_defined & (state["count"] > 1) & (freedom > 0) & (divisor > 0)
    result = np.where(is_defined, moment("xy") / divisor, np.nan)
    result = np.maximum(result, 0) if name in ("var", "std") else result
    return np.sqrt(result) if name == "std" else result
