"""The covariance or the correlation of two arrays along some axes, in one pass over both."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed.lazy.blockwise import reduce
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.fitting import fit, lengths_of
from torchcubed.plan.reduction import Reduction

Named = tuple[Any, Sequence[Hashable]]  # an array, and a name for each of its axes
State = dict[str, Any]
# The count of pairs, the two means, and the sums of products of deviations from those.
_STATE = np.dtype([(field, np.float64) for field in ("n", "a", "b", "aa", "ab", "bb")])
# A covariance also has the ends of the finite pairs, which decide it once a mean is infinite.
_ENDS = ("a_least", "a_most", "b_least", "b_most")
_STATE_WITH_ENDS = np.dtype(_STATE.descr + [(field, np.float64) for field in _ENDS])
_STATES_IN_A_TASK = 6


def cov_or_corr(
    method: str, a: Named, b: Named, kept: list[Hashable], ddof: int, dtype: np.dtype[Any]
) -> Lazy:
    """Reduce every axis that is not `kept`, by "cov" or "corr". A pair with a NaN is skipped."""
    operands, lengths = [a, b], lengths_of([a, b])
    reduced = [name for name in lengths if name not in kept]
    axes = tuple(axis for axis, name in enumerate(lengths) if name in reduced)
    scratch = 3 * dtype.itemsize
    with_ends = method == "cov" and "f" in (a[0].dtype.kind, b[0].dtype.kind)
    state = _STATE_WITH_ENDS if with_ends else _STATE
    work, states = (list(lengths), scratch), (kept, _STATES_IN_A_TASK * state.itemsize)
    steps = fit(method, operands, work=[work], held=[states], along=reduced)
    start = partial(_start, tuple(lengths), a[1], b[1], axes, with_ends)
    finish = partial(_covariance, ddof) if method == "cov" else _correlation
    return reduce(
        method,
        Reduction(start, _merge, finish, ignores_chunking=True),
        kept,
        *operands,
        state_dtype=state,
        dtype=dtype,
        chunks=steps,
        extra_bytes=math.prod(steps.values()) * scratch,
    )


def _start(
    every: Any, dims_a: Any, dims_b: Any, axes: tuple[int, ...], with_ends: bool, a: Any, b: Any
) -> State:
    a, b = _laid_out(a, dims_a, every), _laid_out(b, dims_b, every)
    narrow = np.result_type(a, b, np.float32) if a.dtype.kind == b.dtype.kind == "f" else np.float64
    a, b = a.astype(narrow, copy=False), b.astype(narrow, copy=False)
    # One for a pair and else zero. The CPU multiplies by this sooner than it chooses by a mask.
    pairs = (a == a).astype(narrow) * (b == b).astype(narrow)

    def total(terms: Any, dtype: Any = np.float64) -> Any:
        return np.sum(terms, axis=axes, keepdims=True, dtype=dtype).astype(np.float64, copy=False)

    def paired(values: Any) -> Any:
        values = values * pairs
        return np.where(values != values, 0, values)

    ends = {}
    if with_ends:
        are_finite = np.isfinite(a) & np.isfinite(b)
        for name, each in (("a", a), ("b", b)):
            ends[f"{name}_least"] = np.min(np.where(are_finite, each, np.inf), axis=axes)
            ends[f"{name}_most"] = np.max(np.where(are_finite, each, -np.inf), axis=axes)
    count = total(pairs)
    mean_a, mean_b = (total(paired(each)) / np.maximum(count, 1) for each in (a, b))
    # Distances from a rounded mean need no double precision, and the rounding is made good below.
    near_a, near_b = mean_a.astype(narrow), mean_b.astype(narrow)
    a, b, off_a, off_b = paired(a - near_a), paired(b - near_b), mean_a - near_a, mean_b - near_b
    products = [
        total(x * y, narrow) - count * off
        for x, y, off in ((a, a, off_a * off_a), (a, b, off_a * off_b), (b, b, off_b * off_b))
    ]
    state = (count, mean_a, mean_b, *products)
    sums = {f: np.squeeze(each, axes) for f, each in zip(_STATE.names or (), state, strict=True)}
    return sums | {field: each.astype(np.float64) for field, each in ends.items()}


def _laid_out(chunk: Any, dims: Any, every: Any) -> Any:
    chunk = np.transpose(chunk, [dims.index(name) for name in every if name in dims])
    return chunk[tuple(slice(None) if name in dims else None for name in every)]


def _merge(first: State, second: State) -> State:
    count = first["n"] + second["n"]
    share = second["n"] / np.maximum(count, 1)
    gaps = {name: second[name] - first[name] for name in "ab"}
    merged = {"n": count}
    for name, gap in gaps.items():
        merged[name] = np.where(
            np.isfinite(gap), first[name] + gap * share, first[name] + second[name]
        )
    for field in filter(first.__contains__, _ENDS):
        extreme = np.minimum if field.endswith("least") else np.maximum
        merged[field] = extreme(first[field], second[field])
    for x, y in ("aa", "ab", "bb"):
        merged[x + y] = first[x + y] + second[x + y] + gaps[x] * gaps[y] * (first["n"] * share)
    return merged


def _covariance(ddof: int, state: State) -> Any:
    total = state["ab"]
    if "a_least" in state:
        # About an infinite mean each product is infinite or NaN, and xarray's sum skips the NaNs.
        least, most = (
            (state[f"a_{end}"] - state["a"]) * (state[f"b_{end}"] - state["b"])
            for end in ("least", "most")
        )
        both = np.where(np.isnan(least), most, np.where(np.isnan(most), least, least + most))
        both = np.where(state["a_least"] <= state["a_most"], both, np.nan)
        total = np.where(np.isfinite(state["a"]) & np.isfinite(state["b"]), total, both)
    return np.where(state["n"] > 0, total / (state["n"] - ddof), np.nan)


def _correlation(state: State) -> Any:
    return state["ab"] / (np.sqrt(state["aa"]) * np.sqrt(state["bb"]))
