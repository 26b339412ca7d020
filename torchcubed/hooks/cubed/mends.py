"""Faults of Cubed and flox that everyday xarray code runs into, mended for torchcubed's Specs."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from cubed.array_api.creation_functions import asarray
from cubed.array_api.searching_functions import where
from cubed.core.ops import from_array

from torchcubed.lazy.group_totals import grouped_totals
from torchcubed.plan.options import options_of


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
