"""The table of reductions, and the one function that puts a row of it into a plan."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed.array_api.operands import Axis, any_dtype, check_broadcast
from torchcubed.devices.dtypes import torch_holds
from torchcubed.lazy.blockwise import reduce
from torchcubed.lazy.build import Lazy, chunk_bytes, chunk_shape
from torchcubed.lazy.fitting import fit
from torchcubed.lazy.operands import lazy_of
from torchcubed.lazy.reductions import folds, moments, positions
from torchcubed.lazy.reductions.axes import (
    fan_in,
    numpys_answer,
    other_axes,
    reduced_axes,
    with_axes_kept,
)
from torchcubed.lazy.reductions.request import DType, Recipe, Request

# The running state, a chunk's own, the two merged, and the copies that reading and writing make.
_STATES_IN_A_TASK = 6


class Row(NamedTuple):
    recipe: Callable[[Request], Recipe]
    summary: str
    example: str  # its answer along the first axis of [[1, 6], [3, nan]]


def _extreme(merge: np.ufunc) -> Callable[[Request], Recipe]:
    return partial(folds.idempotent, merge)


_SUM, _PRODUCT = partial(folds.total, np.add), partial(folds.total, np.multiply)
_ARGMAX, _ARGMIN = partial(positions.position, True), partial(positions.position, False)

# Each name is that of NumPy's function, which gives the dtype of the result and refuses bad calls.
TABLE = {
    "sum": Row(_SUM, "The sum", "[4.0, nan]"),
    "prod": Row(_PRODUCT, "The product", "[3.0, nan]"),
    "max": Row(_extreme(np.maximum), "The greatest value", "[3.0, nan]"),
    "min": Row(_extreme(np.minimum), "The least value", "[1.0, nan]"),
    "any": Row(_extreme(np.logical_or), "Whether any value is true", "[True, True]"),
    "all": Row(_extreme(np.logical_and), "Whether every value is true", "[True, True]"),
    "count_nonzero": Row(folds.nonzeros, "The number of values that are not zero", "[2, 2]"),
    "mean": Row(moments.mean, "The mean", "[2.0, nan]"),
    "var": Row(moments.variance, "The variance", "[1.0, nan]"),
    "std": Row(moments.deviation, "The standard deviation", "[1.0, nan]"),
    "argmax": Row(_ARGMAX, "The first position of the greatest value", "[1, 1]"),
    "argmin": Row(_ARGMIN, "The first position of the least value", "[0, 1]"),
    "nansum": Row(_SUM, "The sum", "[4.0, 6.0]"),
    "nanprod": Row(_PRODUCT, "The product", "[3.0, 6.0]"),
    "nanmax": Row(_extreme(np.fmax), "The greatest value", "[3.0, 6.0]"),
    "nanmin": Row(_extreme(np.fmin), "The least value", "[1.0, 6.0]"),
    "nanmean": Row(moments.mean, "The mean", "[2.0, 6.0]"),
    "nanvar": Row(moments.variance, "The variance", "[1.0, 0.0]"),
    "nanstd": Row(moments.deviation, "The standard deviation", "[1.0, 0.0]"),
    "nanargmax": Row(_ARGMAX, "The first position of the greatest value", "[1, 0]"),
    "nanargmin": Row(_ARGMIN, "The first position of the least value", "[0, 0]"),
}


def reduce_by(
    name: str,
    x: Any,
    axis: Axis,
    keepdims: bool,
    split_every: Any,
    *,
    where: Any = True,
    ddof: float = 0.0,
    **options: Any,
) -> Lazy:
    """Reduce by a row of the table. `options` are `dtype` and `initial`, where None is absent."""
    x = lazy_of(x, where)
    axes = reduced_axes(axis, x.ndim)
    operands = [(x, range(x.ndim))]
    options = {key: value for key, value in options.items() if value is not None}
    if "dtype" in options:
        options["dtype"] = any_dtype(options["dtype"])
    if "initial" in options and hasattr(options["initial"], "shape"):
        options["initial"] = np.asarray(options["initial"])[()]
    if where is not True:
        mask = lazy_of(where, x)
        check_broadcast(mask.shape, x.shape)
        operands.append((mask, range(x.ndim - mask.ndim, x.ndim)))
        options["where"] = np.ones(1, mask.dtype)
    request = Request(
        axes,
        tuple(x.shape[each] for each in axes),
        tuple(chunk_shape(x)[each] for each in axes),
        x.dtype,
        _result_dtype(name, x, axes, options),
        skips_nan=name.startswith("nan"),
        is_masked=where is not True,
        initial=options.get("initial"),
        ddof=float(ddof),
    )
    recipe = TABLE[name].recipe(request)
    state_bytes = np.dtype(recipe.state_dtype).itemsize
    states = other_axes(axes, x.ndim), _STATES_IN_A_TASK * state_bytes
    # The request has fixed the chunks along the axes that are reduced.
    own = {axis: chunk_shape(x)[axis] for axis in axes}
    chunks = fit(name, operands, held=[states], along=axes, chunks=own) | own
    result = reduce(
        name,
        recipe.reduction,
        other_axes(axes, x.ndim),
        *operands,
        state_dtype=recipe.state_dtype,
        dtype=request.dtype,
        chunks=chunks,
        block_id=recipe.takes_block_id,
        split_every=fan_in(split_every),
        # Only on torch are a chunk's temporaries made a tile at a time.
        extra_bytes=0 if torch_holds(x.dtype) else 2 * chunk_bytes(x),
    )
    return with_axes_kept(name, result, axes) if keepdims else result


def _result_dtype(name: str, x: Lazy, axes: tuple[int, ...], options: dict[str, Any]) -> DType:
    is_empty = any(x.shape[axis] == 0 for axis in axes)
    stand_in = np.ones((1, 0 if is_empty and x.dtype.kind != "O" else 1), x.dtype)
    return numpys_answer(getattr(np, name), stand_in, axis=1, **options).dtype
