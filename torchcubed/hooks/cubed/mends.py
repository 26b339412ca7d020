"""Faults of Cubed and flox that everyday xarray code runs into, mended for torchcubed's Specs."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import ndindex
import numpy as np
from cubed.array_api.creation_functions import asarray
from cubed.array_api.searching_functions import where
from cubed.core.array import CoreArray
from cubed.core.ops import from_array

from torchcubed._task import current_task
from torchcubed.lazy.group_totals import grouped_totals
from torchcubed.plan.options import options_of


def index(original: Callable[..., Any], x: CoreArray, key: Any) -> Any:
    """Cubed takes any index that keeps the shape, a permutation too, for one that does nothing."""
    items = key if isinstance(key, tuple) else (key,)
    if not options_of(x.spec) or all(type(item) in (int, slice) for item in items):
        return original(x, key)
    items = tuple(np.asarray(i.compute()) if isinstance(i, CoreArray) else i for i in items)
    result, expanded = original(x, items), list(ndindex.ndindex(items).expand(x.shape).raw)
    place = next((i for i, item in enumerate(expanded) if isinstance(item, np.ndarray)), None)
    kept = tuple(n for n, item in zip(result.shape, expanded, strict=False) if item is not None)
    if place is None or kept != x.shape or not x.size:
        return result
    positions = expanded[place]
    if np.array_equal(positions, np.arange(len(positions))):
        return result
    expanded[place] = np.append(positions, positions[-1])
    return original(original(x, tuple(expanded)), (*[slice(None)] * place, slice(-1)))


def arange(original: Callable[..., Any], x: Any, *, stop: Any, step: Any, **options: Any) -> Any:
    """Cubed makes too long a chunk for a fractional or negative step, and lets Zarr cut it."""
    if current_task() is None:
        return original(x, stop=stop, step=step, **options)
    return original(x, stop=math.inf if step < 0 else stop, step=step, **options)[: x.shape[0]]


def promote_scalars(original: Callable[..., Any], x1: Any, x2: Any, op: str) -> Any:
    """xarray passes NumPy scalars, such as the float32 NaN of `where`, and Cubed fails on them."""

    def promoted(value: Any, other: Any) -> Any:
        fails = isinstance(value, np.generic) and not isinstance(value, float | complex)
        ours = options_of(getattr(other, "spec", None))
        return asarray(value, spec=other.spec) if fails and ours else value

    return original(promoted(x1, x2), promoted(x2, x1), op)


def _groupby(original: Callable[..., Any], **options: Any) -> Any:
    """Given no method, flox picks "map-reduce" for Cubed, but too late to prepare for it."""
    reindex, name = options["reindex"], options["agg"].name
    ours = options_of(getattr(options["array"], "spec", None))
    if ours and reindex.blockwise is None and not name.endswith(("first", "last")):
        options["reindex"] = reindex = copy.copy(reindex)
        reindex.blockwise = True
    if not (ours and options["method"] == "map-reduce" and reindex.blockwise):
        return original(**options)
    result, groups = grouped_totals(**options), (options["expected_groups"],)
    if result is None:
        result, groups = original(**options)
    return _fill_absent_groups(result, options["by"], options.get("fill_value")), groups


def _fill_absent_groups(result: Any, labels: Any, fill_value: Any) -> Any:
    """flox leaves the identity there, such as zero for the sum of an empty bin."""
    if fill_value is None or type(labels) is not np.ndarray:
        return result
    present = np.isin(np.arange(result.shape[-1]), labels)
    if present.all():
        return result
    mask = from_array(present, chunks=result.chunks[-1:], spec=result.spec)
    return where(mask, result, asarray(np.array(fill_value, result.dtype), spec=result.spec))


def groupby_reduction(
    original: Callable[..., Any], x: Any, by: Any, func: Any, *args: Any, **options: Any
) -> Any:
    """Cubed squeezes a chunk's labels, so that a single one has no axis left."""
    if options_of(x.spec):
        func = partial(_with_flat_labels, func)
    return original(x, by, func, *args, **options)


def _with_flat_labels(func: Callable[..., Any], chunk: Any, labels: Any, **options: Any) -> Any:
    return func(chunk, np.reshape(labels, -1), **options)


def mend_flox(module: Any) -> None:
    module.cubed_groupby_agg = partial(_groupby, module.cubed_groupby_agg)
