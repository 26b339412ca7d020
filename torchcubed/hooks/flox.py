"""flox's two entry points, which plan with `lazy.groups` when they are given torchcubed's arrays.

flox still names the groups and chooses dtypes and fill values, so that its answers hold. Its
`method`, `engine` and `reindex` say how to compute, and are not needed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from cubed.core.array import CoreArray
from numpy.lib.array_utils import normalize_axis_tuple

from torchcubed import lazy
from torchcubed.hooks.declaring import hook
from torchcubed.lazy.aggregations.statistics import Statistic
from torchcubed.lazy.dask.recognising import adopted
from torchcubed.lazy.groups import reducing
from torchcubed.lazy.groups.scans import SCANS, scan_groups
from torchcubed.lazy.operands import as_lazy, on_host, spec_of
from torchcubed.lazy.protocol import Lazy
from torchcubed.plan.options import options_of

_PICKING = ("min", "max", "first", "last")


def _any_is_ours(*arrays: Any) -> bool:
    return any(isinstance(x, CoreArray) and options_of(x.spec) is not None for x in arrays)


@hook(
    "flox.core:groupby_reduce",
    "array, *by, func, expected_groups, sort, isbin, axis, fill_value, dtype, min_count, method, "
    "engine, reindex, finalize_kwargs",
)
def groupby_reduce(original: Callable[..., Any], /, array: Any, *by: Any, **options: Any) -> Any:
    if not _any_is_ours(array, *by):
        return original(array, *by, **options)
    x = as_lazy(array, spec_of(array, *by))
    by = adopted(by, x.spec)
    by = tuple(each if isinstance(each, CoreArray) else np.asarray(on_host(each)) for each in by)
    labels, groups = _factorised(x, by, **options)
    axis, ndim = options.get("axis"), by[0].ndim
    axes = normalize_axis_tuple(range(-ndim, 0) if axis is None else axis, x.ndim)
    if options.get("min_count") is None:
        fills = options.get("fill_value") is not None and options.get("expected_groups") is not None
        options["min_count"] = int(fills or len(axes) < ndim)
    axes = tuple(sorted(axes)) if len(axes) == ndim else axes
    result = _reduced(x, labels, axes, tuple(map(len, groups)), **options)
    return result, *(each if hasattr(each, "step") else np.asarray(each) for each in groups)


def _factorised(
    x: Any,
    by: tuple[Any, ...],
    expected_groups: Any = None,
    isbin: Any = False,
    sort: bool = True,
    **_: Any,
) -> tuple[Any, list[Any]]:
    """The flat index of each element's group, and for each of `by` the groups."""
    import pandas as pd
    from flox import core

    core._assert_by_is_aligned(x.shape, by)
    given = core._validate_expected_groups(len(by), expected_groups)
    isbins = tuple(isbin) if np.iterable(isbin) else (isbin,) * len(by)
    labels, groups = [], []
    for each, index in zip(
        by, core._convert_expected_groups_to_index(given, isbins, sort), strict=True
    ):
        found: Lazy | np.ndarray
        if isinstance(each, np.ndarray):
            (found,), (index,), _shape = core._factorize_multiple((each,), (index,), False, sort)
        elif isinstance(index, pd.IntervalIndex):
            edges = np.concatenate([index.left, index.right[-1:]])
            found = reducing.binned(each, edges, right=index.closed_right)
        else:
            if index is None:  # the shape of the result depends on them
                index = pd.Index(np.asarray(lazy.unique_values(each))).dropna()
            is_range = isinstance(index, pd.RangeIndex)
            values = range(index.start, index.stop, index.step) if is_range else index.to_numpy()
            found = reducing.found_in(each, values)
        labels.append(found)
        groups.append(index)
    return reducing.flat_labels(labels, tuple(map(len, groups))), groups


def _reduced(
    x: Any,
    labels: Any,
    axes: tuple[int, ...],
    groups: tuple[int, ...],
    *,
    func: Any,
    min_count: int,
    fill_value: Any = None,
    dtype: Any = None,
    finalize_kwargs: Any = None,
    **_: Any,
) -> Any:
    from flox import aggregations, xrdtypes

    name = func.removeprefix("nan") if isinstance(func, str) else func.name
    source, keywords = np.dtype(x.dtype), finalize_kwargs or {}
    if name == "quantile" and "q" not in keywords:
        raise ValueError("Please pass `q` for quantile calculations.")
    if min_count and func in ("nansum", "nanprod") and fill_value is None:
        fill_value = np.nan
    is_served = isinstance(func, str) and reducing.serves(name, source)
    is_time = is_served and source.kind in "mM"
    if is_time:
        averages = name in ("mean", "median", "quantile", "var", "std")
        x = reducing.numbers_of(x, np.float64 if averages else np.int64)
        if name in _PICKING or isinstance(fill_value, np.datetime64 | np.timedelta64):
            is_date = isinstance(fill_value, np.datetime64 | np.timedelta64)
            fill_value = fill_value.astype(source).astype(np.int64) if is_date else None
    numbers = x.dtype
    if source.kind == "b" and name not in ("any", "all"):
        numbers = np.dtype(np.int64)
        # Booleans are counted as they are, which saves writing eight bytes for each.
        x = x if is_served and name == "sum" else lazy.astype(x, numbers)
    agg = aggregations._initialize_aggregation(
        func, dtype, numbers, fill_value, min_count, finalize_kwargs
    )
    final, empty, scarce = agg.dtype["final"], agg.fill_value[agg.name], agg.fill_value["user"]
    if name in ("mean", "median", "quantile") and _holds_dates(x):
        final = source
    if fill_value is xrdtypes.NA:
        scarce = None
        # Only floats can say that a group is empty.
        is_known = isinstance(labels, np.ndarray) and labels.ndim == len(axes)
        is_full = is_known and len(np.unique(labels[labels >= 0])) == np.prod(groups)
        if final.kind in "iu" and not is_full and source.kind in "iu":
            final, empty = xrdtypes.maybe_promote(final)
    with np.errstate(invalid="ignore"):
        fills = (empty, empty if scarce is None else scarce)
        empty, scarce = (np.array(each).astype(final)[()] for each in fills)
    skips = isinstance(func, str) and func.startswith("nan")
    statistic = Statistic(name, np.dtype(x.dtype), final, skips, ddof=keywords.get("ddof", 0))
    statistic = statistic._replace(min_count=agg.min_count, scarce=scarce, empty=empty)
    if is_time and x.dtype.kind == "i":
        statistic = statistic._replace(missing=reducing.NAT)
    if name == "quantile":
        q = np.asarray(keywords["q"], np.float64)
        if not ((q >= 0) & (q <= 1)).all():
            raise ValueError("Quantiles must be in the range [0, 1]")
        statistic = statistic._replace(q=tuple(q.tolist()) if q.ndim else float(q))

    function = None
    if not is_served:
        if "arg" in name:
            raise TypeError(f"a grouped {name} takes real numbers or times, not {source}")
        options = {"func": func, "fill_value": fill_value, "dtype": dtype, "min_count": min_count}
        function = partial(_by_flox, options | {"finalize_kwargs": finalize_kwargs}, statistic)
    result = reducing.reduce_groups(x, labels, axes, groups, statistic, function)
    if is_time and name not in ("count", "any", "all", "argmax", "argmin"):
        return reducing.times_of(result, source)
    return lazy.astype(result, source) if source.kind == "b" and name in _PICKING else result


def _holds_dates(x: Any) -> bool:
    """Whether an array holds cftime's dates. This computes its first element to see."""
    from flox.xrutils import _contains_cftime_datetimes

    return x.dtype.kind == "O" and _contains_cftime_datetimes(np.asarray(x[(slice(1),) * x.ndim]))


def _by_flox(
    options: dict[str, Any], statistic: Statistic, rows: Any, labels: np.ndarray, size: int
) -> np.ndarray:
    """flox's own work on whole groups in memory, for objects, strings and a user's aggregations."""
    import flox

    result = np.full(
        (*np.shape(statistic.q), size, *rows.shape[1:]), statistic.scarce, statistic.dtype
    )
    if (members := labels >= 0).any():
        values = np.moveaxis(np.asarray(rows)[members], 0, -1)
        reduced: Any = flox.groupby_reduce(values, labels[members], **options)
        found, present = reduced[:2]
        first = np.ndim(statistic.q)
        result[(*[slice(None)] * first, present)] = np.moveaxis(found, -1, first)
    return result


@hook("flox.scan:groupby_scan", "array, *by, func, expected_groups, axis, dtype, method, engine")
def groupby_scan(original: Callable[..., Any], /, array: Any, *by: Any, **options: Any) -> Any:
    if not _any_is_ours(array):
        return original(array, *by, **options)
    from flox import core

    name, source = getattr(options["func"], "name", options["func"]), np.dtype(array.dtype)
    axes = normalize_axis_tuple(options.get("axis", -1), array.ndim)
    if name not in SCANS or len(axes) > 1 or options.get("expected_groups") is not None:
        raise NotImplementedError(f"the grouped scans are {SCANS}: on one axis, of all the groups")
    if name.endswith("fill") and source.kind != "f":
        return array
    if source.kind not in "biufcmM":
        raise TypeError(f"a grouped {name} of a lazy array takes numbers or times, not {source}")
    host = tuple(map(np.asarray, by))
    if any(each.shape != (array.shape[axes[0]],) for each in host):
        raise ValueError("a grouped scan takes one label for each position along its axis")
    labels = core._factorize_multiple(host, (None,) * len(host), False, False)[0][0]
    x = reducing.numbers_of(array, np.int64) if source.kind in "mM" else array
    dtype = np.dtype(options.get("dtype") or source)
    if x.dtype.kind in "biu":
        dtype = np.dtype("uint64" if source.kind == "u" else "int64")
    result = scan_groups(name, x, labels + 1, axes[0], dtype)
    return reducing.times_of(result, source) if source.kind in "mM" else result
