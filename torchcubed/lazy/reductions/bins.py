"""The edges of a histogram's bins. NumPy places them, from as little of the data as it needs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.interop.fallback import on_host as steering_values
from torchcubed.lazy.blockwise import blockwise, pointwise
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import as_lazy, on_host
from torchcubed.lazy.reductions import functions
from torchcubed.lazy.reductions.axes import computed_now, numpys_answer
from torchcubed.lazy.reductions.quantiles import nanpercentile

# From the least and the greatest value, the bins and the range, as NumPy's functions take those.
Placing = Callable[..., np.ndarray]


def in_one_dimension(ends: np.ndarray, bins: Any, limits: Any) -> np.ndarray:
    return np.histogram_bin_edges(ends, bins, limits)


def in_several_dimensions(ends: np.ndarray, bins: Any, limits: Any) -> np.ndarray:
    """`histogramdd` gives its edges another dtype than `histogram` does."""
    return np.histogramdd(ends[:, None], [bins], [limits])[1][0]


def edges_of(place: Placing, x: Lazy, bins: Any, limits: Any) -> Lazy:
    """In one chunk. Only a number of bins that is to be estimated computes anything now."""
    if limits is not None:
        limits = tuple(np.asarray(on_host(n))[()] if hasattr(n, "shape") else n for n in limits)
    if isinstance(bins, str) and place is in_one_dimension:
        bins = _estimated_count(x, bins, limits)
    bins = np.asarray(on_host(bins))[()]
    edges = numpys_answer(place, np.empty(0, x.dtype), bins, limits)
    if np.ndim(bins) or limits is not None or not x.size:
        return as_lazy(edges, x.spec, edges.shape)
    return blockwise(
        "histogram",
        partial(_between, place, bins),
        ["edge"],
        (functions.min(x), ()),
        (functions.max(x), ()),
        dtype=numpys_answer(place, np.zeros(1, x.dtype), 1, None).dtype,
        new_axes={"edge": len(edges)},
    )


def _between(place: Placing, bins: int, least: Any, greatest: Any) -> np.ndarray:
    return place(np.stack(steering_values([least, greatest])), bins, None)


def _estimated_count(x: Lazy, rule: str, limits: Any) -> int:
    np.histogram_bin_edges([], rule, limits)
    if rule == "stone":
        raise ValueError(
            "bins='stone' would count a lazy array once for every number of bins. "
            "Choose another estimator, such as 'auto', or give the number"
        )
    if not x.size:
        return 1
    inside = pointwise("histogram", partial(_inside, limits), x, dtype="float64")
    is_counted = pointwise("histogram", np.equal, inside, inside, dtype=bool)
    wanted = [functions.sum(is_counted), functions.nanmin(inside), functions.nanmax(inside)]
    wanted += [functions.min(x), functions.max(x), _statistic(rule, inside)]
    n, least, greatest, first, last, statistic = computed_now(*wanted)
    first, last = np.histogram_bin_edges(np.stack([first, last]), 1, limits).astype("float64")
    width = _width(rule, int(n), float(greatest - least), statistic) if n else 0
    if not width > 0:
        return 1
    return math.ceil((last - first) / (max(width, 1) if x.dtype.kind in "biu" else width))


def _inside(limits: Any, chunk: Any) -> Any:
    wide = chunk.astype("float64")
    if limits is None:
        return wide
    return np.where((chunk >= limits[0]) & (chunk <= limits[1]), wide, math.nan)


def _statistic(rule: str, x: Lazy) -> Lazy:
    """What the rule needs beside the count and the extremes: quartiles, skewness or deviation."""
    if rule in ("auto", "fd"):
        return nanpercentile(x, [25, 75])
    if rule != "doane":
        return functions.nanstd(x)
    moments = functions.nanmean(x), functions.nanstd(x)
    return functions.nanmean(pointwise("histogram", _cubed_score, x, *moments, dtype=x.dtype))


def _cubed_score(chunk: Any, mean: Any, deviation: Any) -> Any:
    return ((chunk - mean) / deviation) ** 3


def _width(rule: str, n: int, span: float, statistic: Any) -> float:
    by_count = {"sqrt": math.sqrt(n), "sturges": math.log2(n) + 1, "rice": 2 * n ** (1 / 3)}
    if rule in by_count:
        return span / by_count[rule]
    if rule == "scott":
        return (24 * math.sqrt(math.pi) / n) ** (1 / 3) * float(statistic)
    if rule == "doane":
        error = math.sqrt(6 * max(n - 2, 0) / ((n + 1) * (n + 3)))
        return span / (by_count["sturges"] + math.log2(1 + abs(statistic) / error)) if error else 0
    by_quartiles = 2 * float(statistic[1] - statistic[0]) * n ** (-1 / 3)
    if rule == "fd":
        return by_quartiles
    return min(max(by_quartiles, span / by_count["sqrt"] / 2), span / by_count["sturges"])
