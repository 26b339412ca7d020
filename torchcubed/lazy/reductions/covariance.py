"""The covariance or the correlation of two arrays along some axes, in one pass over both."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.counting import chunk_total
from torchcubed.lazy.aggregations.folds import State
from torchcubed.lazy.aggregations.members import Along
from torchcubed.lazy.aggregations.moments import merged_mean
from torchcubed.lazy.aggregations.statistics import Statistic
from torchcubed.lazy.blockwise import reduce
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.fitting import fit, lengths_of
from torchcubed.plan.reduction import Reduction

Named = tuple[Any, Sequence[Hashable]]  # an array, and a name for each of its axes
# The count of pairs, the two means, and the sums of products of deviations from those.
_SUMS = ("count", "a", "b", "aa", "ab", "bb")
# The mean of doubles is kept in two parts, as for a variance.
_OFFSETS = ("a_offset", "b_offset")
# A covariance also has the ends of the finite pairs, which decide it once a mean is infinite.
_ENDS = ("a_least", "a_most", "b_least", "b_most")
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
    has_offsets = _narrow(a[0].dtype, b[0].dtype) == np.float64
    names = _SUMS + _OFFSETS * has_offsets + _ENDS * with_ends
    state = np.dtype([(name, np.float64) for name in names])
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
        selectable=range(len(kept)),
        extra_bytes=math.prod(steps.values()) * scratch,
    )


def _narrow(a: np.dtype[Any], b: np.dtype[Any]) -> np.dtype[Any]:
    return np.result_type(a, b, np.float32) if a.kind == b.kind == "f" else np.dtype(np.float64)


def _start(
    every: Any, dims_a: Any, dims_b: Any, axes: tuple[int, ...], with_ends: bool, a: Any, b: Any
) -> State:
    a, b = _laid_out(a, dims_a, every), _laid_out(b, dims_b, every)
    narrow = _narrow(a.dtype, b.dtype)
    a, b = a.astype(narrow, copy=False), b.astype(narrow, copy=False)
    # These two are NaN wherever either was, in fewer passes than a mask and two choices take.
    larger = np.maximum(a, b)
    a, b = np.minimum(larger, a), np.minimum(larger, b)

    def total(terms: Any, dtype: Any = narrow) -> Any:
        return chunk_total(terms, axes, dtype, as_single=True).astype(np.float64, copy=False)

    def paired(values: Any) -> Any:
        return np.where(values != values, 0, values)

    ends = {}
    if with_ends:
        are_finite = np.isfinite(a) & np.isfinite(b)
        for name, each in (("a", a), ("b", b)):
            ends[f"{name}_least"] = np.min(np.where(are_finite, each, np.inf), axis=axes)
            ends[f"{name}_most"] = np.max(np.where(are_finite, each, -np.inf), axis=axes)
    count = Along(larger, axes).count(Statistic("count", narrow, narrow, size=larger.size))
    count = count.astype(np.float64)
    divisor, state, distances, offsets = np.maximum(count, 1), {"count": count}, {}, {}
    for name, each in (("a", a), ("b", b)):
        # Distances from a rounded mean need no double precision, and make good its rounding.
        centre = (total(paired(each), np.float64) / divisor).astype(narrow)
        distances[name] = paired(each - centre)
        offset = offsets[name] = total(distances[name]) / divisor
        if narrow == np.float64:
            state |= {name: centre, f"{name}_offset": offset}
        else:
            state[name] = np.where(np.isfinite(centre), centre + offset, centre)
    for x, y in ("aa", "ab", "bb"):
        state[x + y] = total(distances[x] * distances[y]) - count * (offsets[x] * offsets[y])
    sums = {field: np.squeeze(each, axes) for field, each in state.items()}
    return sums | {field: each.astype(np.float64) for field, each in ends.items()}


def _laid_out(chunk: Any, dims: Any, every: Any) -> Any:
    chunk = np.transpose(chunk, [dims.index(name) for name in every if name in dims])
    return chunk[tuple(slice(None) if name in dims else None for name in every)]


def _merge(first: State, second: State) -> State:
    merged, gaps, weighted = {"count": first["count"] + second["count"]}, {}, {}
    for name in "ab":
        fields, gaps[name], weighted[name] = merged_mean(first, second, name, f"{name}_offset")
        is_finite = np.isfinite(second[name] - first[name])
        merged |= fields | {name: np.where(is_finite, fields[name], first[name] + second[name])}
    for field in filter(first.__contains__, _ENDS):
        extreme = np.minimum if field.endswith("least") else np.maximum
        merged[field] = extreme(first[field], second[field])
    for x, y in ("aa", "ab", "bb"):
        merged[x + y] = first[x + y] + second[x + y] + gaps[x] * weighted[y]
    return merged


def _covariance(ddof: int, state: State) -> Any:
    total = state["ab"]
    if "a_least" in state:
        # About an infinite mean each product is infinite or NaN, and xarray's sum skips the NaNs.
        a, b = (
            np.where(np.isfinite(state[n]), state[n] + state.get(f"{n}_offset", 0), state[n])
            for n in "ab"
        )
        least, most = (
            (state[f"a_{end}"] - a) * (state[f"b_{end}"] - b) for end in ("least", "most")
        )
        both = np.where(np.isnan(least), most, np.where(np.isnan(most), least, least + most))
        both = np.where(state["a_least"] <= state["a_most"], both, np.nan)
        total = np.where(np.isfinite(state["a"]) & np.isfinite(state["b"]), total, both)
    return np.where(state["count"] > 0, total / (state["count"] - ddof), np.nan)


def _correlation(state: State) -> Any:
    return state["ab"] / (np.sqrt(state["aa"]) * np.sqrt(state["bb"]))
