"""Exact medians and quantiles: of whole lanes where one fits in a task, and else by selection."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.operands import WEAK_TYPES, Axis, axes_of
from torchcubed.array_api.ranks import Quantiles
from torchcubed.lazy.blockwise import blockwise
from torchcubed.lazy.build import Lazy, Shape, task_memory
from torchcubed.lazy.fitting import with_whole_axes
from torchcubed.lazy.operands import lazy_of, on_host
from torchcubed.lazy.reductions.along import reduce_by
from torchcubed.lazy.reductions.axes import (
    chunk_size,
    numpys_answer,
    other_axes,
    with_axes_kept,
)
from torchcubed.lazy.reductions.lanes import sort_bytes
from torchcubed.lazy.reductions.selection import can_select, values_at_ranks

# For each rank that is read from a lane: its position, the value, and the arithmetic on both.
_BYTES_PER_RANK = 64


def _median(name: str) -> Callable[..., Lazy]:
    def function(
        a: Any, axis: Axis = None, *, overwrite_input: bool = False, keepdims: bool = False
    ) -> Lazy:
        x, theirs = lazy_of(a), getattr(np, name)
        if not x.size:
            return reduce_by(name.replace("median", "mean"), x, axis, keepdims, None)
        numpys_answer(theirs, np.ones(2, x.dtype))
        wanted = Quantiles.median(x.dtype, skips_nan=name.startswith("nan"))
        return _quantiles(name, x, axis, keepdims, theirs, wanted, ())

    return _published(name, function, "The median", "")


def _quantile(name: str, middle: float) -> Callable[..., Lazy]:
    def function(
        a: Any,
        q: Any,
        axis: Axis = None,
        *,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Lazy:
        x, theirs = lazy_of(a), getattr(np, name)
        q = q if type(q) in WEAK_TYPES else np.array(on_host(q))
        wanted = numpys_answer(Quantiles.asked_of, theirs, x.dtype, q, method)
        if name.startswith("nan") and not x.size:  # NumPy's result then has no axes for `q`
            return reduce_by("nanmean", x, axis, keepdims, None)
        of_lanes = partial(theirs, q=q, method=method)
        return _quantiles(name, x, axis, keepdims, of_lanes, wanted, np.shape(q))

    summary = f"{name.removeprefix('nan').title()}s by any of NumPy's methods"
    return _published(name, function, summary, f"{middle}, ")


def _published(name: str, function: Any, summary: str, argument: str) -> Callable[..., Lazy]:
    skips_nan = name.startswith("nan")
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""{summary}, exactly, along axes of any size{", skipping NaN" * skips_nan}.

    >>> x = cubed.asarray([[1, 6], [3, np.nan]], chunks=1, spec=spec)
    >>> torchcubed.lazy.{name}(x, {argument}axis=0).compute().tolist()
    [2.0, {6.0 if skips_nan else "nan"}]
    """
    return function


median, nanmedian = _median("median"), _median("nanmedian")
quantile, nanquantile = _quantile("quantile", 0.5), _quantile("nanquantile", 0.5)
percentile, nanpercentile = _quantile("percentile", 50), _quantile("nanpercentile", 50)


def _quantiles(
    label: str,
    x: Lazy,
    axis: Axis,
    keepdims: bool,
    of_lanes: Callable[..., Any],
    wanted: Quantiles,
    q_shape: Shape,
) -> Lazy:
    axes = axes_of(axis, x.ndim)
    kept, length = other_axes(axes, x.ndim), math.prod(x.shape[each] for each in axes)
    leading = {f"q{index}": n for index, n in enumerate(q_shape)}
    as_result: dict[str, Any] = {"dtype": wanted.dtype, "new_axes": leading}
    scratch = sort_bytes(x) + wanted.rank_count * _BYTES_PER_RANK // max(length, 1)
    cost = 3 * x.dtype.itemsize + scratch + wanted.rank_count * 16 / max(length, 1)
    if not x.size:
        nothing = partial(_of_nothing, len(q_shape), axes)
        x = with_whole_axes(label, x, axes)
        result = blockwise(label, nothing, [*leading, *kept], (x, range(x.ndim)), **as_result)
    elif length * cost <= task_memory(x) or not can_select(x.dtype):
        x = with_whole_axes(label, x, axes, cost)
        result = blockwise(
            label,
            partial(of_lanes, axis=axes),
            [*leading, *kept],
            (x, range(x.ndim)),
            extra_bytes=scratch * chunk_size(x),
            selectable=range(len(leading), len(leading) + len(kept)),
            **as_result,
        )
    else:
        values, numbers = values_at_ranks(label, x, axes, wanted)
        result = blockwise(
            label,
            partial(_from_ranked, wanted, q_shape),
            [*leading, *kept],
            (values, [*kept, "rank"]),
            (numbers, kept),
            **as_result,
        )
    return with_axes_kept(label, result, axes, len(q_shape)) if keepdims else result


def _of_nothing(leading: int, axes: tuple[int, ...], chunk: Any) -> Any:
    if chunk.dtype.kind == "M":
        return np.array("NaT", chunk.dtype)
    return np.expand_dims(np.mean(chunk, axes), tuple(range(leading)))


def _from_ranked(wanted: Quantiles, q_shape: Shape, values: Any, numbers: Any) -> Any:
    found = wanted.from_ranked(values, numbers[..., None])
    return np.moveaxis(found, -1, 0).reshape((*q_shape, *numbers.shape))
