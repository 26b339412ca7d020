"""NumPy's functions that sort, search, count and take quantiles."""

# mypy: disable-error-code="has-type"
# The table's lambdas look the namespace up when they are called, which mypy cannot follow.

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import torchcubed.array_api as api
from torchcubed.array_api.array import Array, node_of, wrap
from torchcubed.array_api.interop.fallback import on_host
from torchcubed.array_api.interop.reductions import has_nan
from torchcubed.array_api.operands import Axis, NeedsNumpy, as_array, axes_of, computed

Function = Callable[..., Any]

_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")
# The methods of `quantile` that pick an element, and how each rounds the position.
_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


def _sorting(name: str) -> Function:
    def function(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
        if kind not in _KINDS or not (np.ndim(a) or axis is None):
            raise NeedsNumpy("there is no such kind of sort, or nothing to sort")
        return getattr(api, name)(a, axis=axis)

    return function


def _sorted_rows(a: Any, axis: Axis, skip_nan: bool) -> tuple[Array, Array]:
    """The reduced axes as one sorted last axis, and the last position in it that counts."""
    a = as_array(a)
    if not a.size:
        raise NeedsNumpy("the array is empty")
    axes = axes_of(axis, a.ndim)
    moved = api.moveaxis(a, axes, range(a.ndim - len(axes), a.ndim))
    rows = api.sort(api.reshape(moved, (*moved.shape[: a.ndim - len(axes)], -1)))
    if skip_nan and has_nan(a):
        return rows, api.maximum(api.count_nonzero(rows == rows, axis=-1, keepdims=True) - 1, 0)
    return rows, api.full_like(rows[..., :1], rows.shape[-1] - 1, dtype="int64")


def _spoilt(result: Array, rows: Array, skip_nan: bool) -> Array:
    """NaN is sorted last, and makes the statistics of its row NaN."""
    if skip_nan or not has_nan(rows):
        return result
    return api.where(api.isnan(rows[..., -1:]), rows[..., -1:], result)


def _kept_shape(a: Any, axis: Axis, keepdims: bool) -> list[int]:
    axes = axes_of(axis, np.ndim(a))
    return [1 if i in axes else n for i, n in enumerate(np.shape(a)) if keepdims or i not in axes]


def _median(skip_nan: bool, a: Any, axis: Axis = None, *, keepdims: bool = False) -> Array:
    if not np.size(a):
        return api.mean(a, axis=axis, keepdims=keepdims)
    rows, last = _sorted_rows(a, axis, skip_nan)
    middle = api.take_along_axis(rows, api.concat([last // 2, (last + 1) // 2], axis=-1))
    mean = api.mean(middle, axis=-1, keepdims=True)
    median = _spoilt(api.where(last % 2 == 0, middle[..., :1], mean), rows, skip_nan)
    return wrap(node_of(api.reshape(median, _kept_shape(a, axis, keepdims))))


def _quantile(
    function: Function,
    a: Any,
    q: Any,
    axis: Axis = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    if method not in ("linear", "midpoint", *_ROUNDINGS):
        raise NeedsNumpy(f"torchcubed lacks the method {method!r}")
    skip_nan, q = function.__name__.startswith("nan"), on_host(q)
    rows, last = _sorted_rows(a, axis, skip_nan)
    # NumPy checks q, and says what dtype it leads to: that depends on its version.
    dtype = function(np.ones(2, rows.dtype), q, method=method).dtype
    fractions = np.ravel(q) / (100 if "percentile" in function.__name__ else 1)
    position = last * fractions.astype("float64")

    def at(places: Any) -> Array:
        return api.astype(api.take_along_axis(rows, api.astype(places, "int64")), dtype)

    if method in _ROUNDINGS:
        result = at(_ROUNDINGS[method](position))
    else:
        low, high = at(position // 1), at(api.minimum(position // 1 + 1, last))
        weight = position % 1 if method == "linear" else api.ceil(position % 1) / 2
        weight, gap = api.astype(weight, dtype), high - low
        result = api.where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))
    result = api.moveaxis(_spoilt(result, rows, skip_nan), -1, 0)
    return wrap(node_of(api.reshape(result, (*np.shape(q), *_kept_shape(a, axis, keepdims)))))


def _unique(
    ar: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    if as_array(ar).dtype.kind == "c":
        raise NeedsNumpy("torchcubed lacks this function for complex numbers")
    values, indices, inverse, counts = api.unique_all(ar)
    # Here, unlike in the standard, every NaN is the same value.
    if (numbers := int(api.count_nonzero(values == values))) < values.size:
        values, indices = values[: numbers + 1], indices[: numbers + 1]
        inverse = api.minimum(inverse, numbers)
        counts = api.concat([counts[:numbers], api.sum(counts[numbers:], keepdims=True)])
    wanted = zip(
        (indices, inverse, counts), (return_index, return_inverse, return_counts), strict=True
    )
    extras = [found for found, asked in wanted if asked]
    return (values, *extras) if extras else values


def _bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Array:
    x = as_array(x)
    if x.ndim != 1 or not x.size or not np.can_cast(x.dtype, "int64") or api.min(x) < 0:
        raise NeedsNumpy("the labels are not a list of natural numbers")
    if minlength < 0 or (weights is not None and np.shape(weights) != x.shape):
        raise NeedsNumpy("the length or the weights do not fit")
    nodes = [node_of(api.astype(x, "int64"))]
    if weights is not None:
        nodes.append(node_of(as_array(weights).astype("float64", casting="safe")))
    count = partial(torch.bincount, minlength=int(minlength))
    return wrap(computed("bincount", count, nodes, nodes[-1].dtype))


def _digitize(x: Any, bins: Any, right: bool = False) -> Array:
    edges = np.asarray(on_host(bins))
    if edges.ndim != 1 or np.iscomplexobj(x) or not (edges[:-1] <= edges[1:]).all():
        raise NeedsNumpy("the bins do not increase")
    return api.searchsorted(edges, x, side="left" if right else "right")


def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None
) -> tuple[Array, Array]:
    a = api.reshape(as_array(a), (-1,))
    if isinstance(bins, str) or not a.size or a.dtype.kind not in "iuf":
        raise NeedsNumpy("the bins are estimated, or there are no real numbers to count")
    extremes = on_host(api.stack([api.min(a), api.max(a)]))
    edges = np.histogram_bin_edges(extremes, on_host(bins), on_host(range))
    # The last bin holds its upper edge. The counts at both ends are of values outside the bins.
    places = api.searchsorted(edges, a, side="right")
    places = api.where(a == edges[-1], len(edges) - 1, places)
    counts = _bincount(places, minlength=len(edges) + 1)[1:-1]
    if density:
        counts = counts / np.diff(edges).astype(float) / api.sum(counts)
    return counts, api.asarray(edges, device=a.device, copy=True)


def _isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Array:
    return api.isin(as_array(element), as_array(test_elements), invert=invert)


FUNCTIONS: dict[Function, Function] = {
    np.argsort: _sorting("argsort"),
    np.bincount: _bincount,
    np.digitize: _digitize,
    np.histogram: _histogram,
    np.isin: _isin,
    np.median: partial(_median, False),
    np.nanmedian: partial(_median, True),
    np.nanpercentile: partial(_quantile, np.nanpercentile),
    np.nanquantile: partial(_quantile, np.nanquantile),
    np.percentile: partial(_quantile, np.percentile),
    np.quantile: partial(_quantile, np.quantile),
    np.searchsorted: lambda a, v, side="left", sorter=None: api.searchsorted(
        a, v, side=side, sorter=sorter
    ),
    np.sort: _sorting("sort"),
    np.unique: _unique,
    np.unique_all: lambda x: api.unique_all(x),
    np.unique_counts: lambda x: api.unique_counts(x),
    np.unique_inverse: lambda x: api.unique_inverse(x),
    np.unique_values: lambda x: api.unique_values(x),
}
