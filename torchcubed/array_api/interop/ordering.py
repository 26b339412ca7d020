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
from torchcubed.array_api.counting import numbers_in_sorted
from torchcubed.array_api.interop.fallback import on_host
from torchcubed.array_api.interop.reductions import has_nan
from torchcubed.array_api.operands import Axis, NeedsNumpy, as_array, axes_of, computed, operand
from torchcubed.array_api.ranks import Quantiles
from torchcubed.array_api.running import is_plain
from torchcubed.array_api.sorting import values_at_ranks

Function = Callable[..., Any]

_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")
# The most entries in a table of the ranks that each count of values needs.
_LARGEST_TABLE = 1 << 16


def _sorting(name: str) -> Function:
    def function(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
        if kind not in _KINDS or not (np.ndim(a) or axis is None):
            raise NeedsNumpy("there is no such kind of sort, or nothing to sort")
        return getattr(api, name)(a, axis=axis)

    return function


def _statistics(a: Any, axis: Axis, wanted: Quantiles) -> Array:
    """The quantiles along the last axis, after the axes that are not reduced."""
    a = as_array(a)
    if not a.size:
        raise NeedsNumpy("the array is empty")
    axes = axes_of(axis, a.ndim)
    rows = api.moveaxis(a, axes, range(a.ndim - len(axes), a.ndim))
    if len(axes) != 1:
        rows = api.reshape(rows, (*rows.shape[: a.ndim - len(axes)], -1))
    length = rows.shape[-1]
    if is_plain(rows) and length * wanted.rank_count <= min(_LARGEST_TABLE, rows.size):
        table = wanted.ranks(np.arange(length + 1)[:, None])
        return wanted.from_ranked(*values_at_ranks(rows, table, wanted.skips_nan))
    rows = api.sort(rows)
    if not has_nan(a):
        numbers = api.asarray([length], device=a.device).reshape([1] * rows.ndim)
    elif wanted.skips_nan:
        numbers = numbers_in_sorted(rows)
    else:  # NaN is sorted last, and leaves its row no quantiles
        numbers = length * ~api.isnan(rows[..., -1:])
    nodes = [node_of(rows), operand(wanted.ranks(numbers), node_of(rows).device)]
    return wanted.from_ranked(wrap(computed("gather", _at_ranks, nodes, rows.dtype)), numbers)


def _at_ranks(rows: torch.Tensor, ranks: torch.Tensor) -> torch.Tensor:
    """Unlike `take_along_axis`, this need not check the ranks or count along the other axes."""
    return rows.gather(-1, ranks.expand(*rows.shape[:-1], ranks.shape[-1]))


def _kept_shape(a: Any, axis: Axis, keepdims: bool) -> list[int]:
    axes = axes_of(axis, np.ndim(a))
    return [1 if i in axes else n for i, n in enumerate(np.shape(a)) if keepdims or i not in axes]


def _median(skip_nan: bool, a: Any, axis: Axis = None, *, keepdims: bool = False) -> Array:
    if not np.size(a):
        return api.mean(a, axis=axis, keepdims=keepdims)
    median = _statistics(a, axis, Quantiles.median(as_array(a).dtype, skip_nan))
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
    q = on_host(q)
    wanted = Quantiles.asked_of(function, as_array(a).dtype, q, method)
    result = api.moveaxis(_statistics(a, axis, wanted), -1, 0)
    return wrap(node_of(api.reshape(result, (*np.shape(q), *_kept_shape(a, axis, keepdims)))))


def _unique(
    ar: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    if as_array(ar).dtype.kind == "c":
        raise NeedsNumpy("torchcubed lacks this function for complex numbers")
    if return_index or return_inverse:
        values, indices, inverse, counts = api.unique_all(ar)
    else:  # sorting the values is quicker than finding their order
        values, counts = api.unique_counts(ar)
        indices = inverse = counts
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
