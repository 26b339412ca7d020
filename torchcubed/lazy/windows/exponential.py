"""Exponentially weighted moving statistics, as scans of decaying sums.

Variances and their kin add up products of distances from the means, so a large mean costs no
digits. Each mean is kept as the latest value and an offset from that.
"""

from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.running import accumulated
from torchcubed.lazy.aggregations.folds import Fold, State
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.windows.carries import scan

# Each statistic's sums of products, named by their factors: "x" is the first array, "y" the last.
_PRODUCTS = {"var": ("xx",), "std": ("xx",), "cov": ("xy",), "corr": ("xy", "xx", "yy")}


def rolling_exp(name: str, *arrays: Any, alpha: float, axis: int, min_weight: float = 0) -> Lazy:
    """A statistic in which each step back weighs `1 - alpha` times as much, skipping NaN."""
    dtype = np.result_type(*(x.dtype for x in arrays), "f4")
    products = _PRODUCTS.get(name, ())
    means = [field for each in _factors(products) for field in (each, f"{each}_offset")]
    fields = (*_sums(products), *means, "decay")
    fold = Fold(
        partial(_lift, products, 1 - alpha),
        partial(_merge, products),
        partial(_finish, name, alpha, min_weight),
        tuple((field, "f8") for field in fields),
        by_rows=None if products else partial(_sums_by_rows, 1 - alpha),
    )
    return scan(f"rolling_exp {name}", fold, *arrays, axis=axis, dtype=dtype)


def _sums(products: tuple[str, ...]) -> tuple[str, ...]:
    return ("count", "weight", *(("squared_weight", *products) if products else ("sum",)))


def _factors(products: tuple[str, ...]) -> list[str]:
    return sorted(set("".join(products)))


def _lift(products: tuple[str, ...], decay: float, *chunks: Any) -> State:
    is_number = (chunks[0] == chunks[0]) & (chunks[-1] == chunks[-1])
    values = {k: np.where(is_number, chunks[i].astype("f8"), 0) for k, i in (("x", 0), ("y", -1))}
    weight = is_number.astype("f8")
    state = dict.fromkeys(_sums(products), weight) | {"decay": np.full_like(weight, decay)}
    for each in _factors(products):
        # An infinity's distance from itself is NaN, as the statistic then is.
        state[each], state[f"{each}_offset"] = values[each], values[each] - values[each]
    sums = {pair: state[f"{pair[0]}_offset"] * state[f"{pair[1]}_offset"] for pair in products}
    return state | (sums or {"sum": values["x"]})


def _merge(products: tuple[str, ...], a: State, b: State) -> State:
    decay = b["decay"]
    kept = {"count": 1, "squared_weight": decay * decay}
    state = {name: a[name] * kept.get(name, decay) + b[name] for name in _sums(products)}
    if products:
        has_later, gaps = b["weight"] > 0, {}
        earlier_share = a["weight"] * decay / np.where(has_later, state["weight"], 1)
        for each in _factors(products):
            offset = f"{each}_offset"
            gaps[each] = (b[each] - a[each]) + (b[offset] - a[offset])
            state[each] = np.where(has_later, b[each], a[each])
            state[offset] = np.where(has_later, b[offset] - gaps[each] * earlier_share, a[offset])
        for pair in products:
            state[pair] = state[pair] + earlier_share * b["weight"] * gaps[pair[0]] * gaps[pair[1]]
    return state | {"decay": a["decay"] * decay}


def _sums_by_rows(decay: float, state: State, axis: int, carry: State | None) -> State:
    steps = {"count": (np.add, 1), "decay": (np.multiply, 1)}
    sums = {}
    for name, each in state.items():
        ufunc, factor = steps.get(name, (np.add, decay))
        sums[name] = accumulated(ufunc, each, axis, carry[name] if carry else None, factor)
    return sums


def _finish(name: str, alpha: float, min_weight: float, state: State) -> Any:
    weight = state["weight"]
    is_defined = (alpha * weight >= min_weight) & (state["count"] > 0)
    if name in ("sum", "mean"):
        return np.where(is_defined, state["sum"] / (1 if name == "sum" else weight), np.nan)
    freedom = weight - state["squared_weight"] / weight
    divisor = np.sqrt(state["xx"] * state["yy"]) if name == "corr" else freedom
    is_defined = is_defined & (state["count"] > 1) & (freedom > 0) & (divisor > 0)
    result = np.where(is_defined, state[_PRODUCTS[name][0]] / divisor, np.nan)
    return np.sqrt(result) if name == "std" else result
