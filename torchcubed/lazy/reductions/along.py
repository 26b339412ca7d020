"""Reducing whole axes by a row of the table of statistics."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed.array_api.operands import Axis, any_dtype, check_broadcast
from torchcubed.devices.dtypes import torch_holds
from torchcubed.lazy.aggregations.folds import Fold, State
from torchcubed.lazy.aggregations.members import Along
from torchcubed.lazy.aggregations.statistics import Statistic
from torchcubed.lazy.aggregations.table import fold_of
from torchcubed.lazy.aggregations.values import DType, cast, widened
from torchcubed.lazy.blockwise import reduce
from torchcubed.lazy.build import Lazy, Shape, chunk_bytes, chunk_shape
from torchcubed.lazy.fitting import fit
from torchcubed.lazy.operands import lazy_of
from torchcubed.lazy.reductions.axes import (
    fan_in,
    numpys_answer,
    other_axes,
    reduced_axes,
    with_axes_kept,
)
from torchcubed.plan.reduction import Reduction

# The running state, a chunk's own, the two merged, and the copies that reading and writing make.
_STATES_IN_A_TASK = 6


class ReducedAxes(NamedTuple):
    axes: Shape
    lengths: Shape
    steps: Shape  # the chunk lengths along them

    @classmethod
    def of(cls, x: Lazy, axes: Shape) -> "ReducedAxes":
        return cls(axes, tuple(x.shape[a] for a in axes), tuple(chunk_shape(x)[a] for a in axes))

    def members(self, chunk: Any, mask: Any = None, block_id: Shape | None = None) -> Along:
        blocks = block_id[len(block_id) - len(self.axes) :] if block_id else ()
        starts = tuple(index * step for index, step in zip(blocks, self.steps, strict=False))
        return Along(chunk, self.axes, mask, starts, self.lengths)


def reduce_by(
    name: str,
    x: Any,
    axis: Axis,
    keepdims: bool,
    split_every: Any,
    *,
    where: Any = True,
    ddof: float = 0.0,
    empty: int | None = None,
    **options: Any,
) -> Lazy:
    """As NumPy's function `name`. `options` are `dtype` and `initial`, where None is absent.

    `empty` is the position that `nanargmax` gives, in place of an error, for a lane of NaN alone.
    """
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
    along, dtype = ReducedAxes.of(x, axes), _result_dtype(name, x, axes, options)
    statistic = Statistic(
        name.removeprefix("nan"),
        x.dtype,
        dtype,
        skips=name.startswith("nan"),
        ddof=float(ddof),
        initial=options.get("initial"),
        empty=empty,
        total=widened(dtype),
        size=math.prod(along.lengths),
    )
    statistic = statistic._replace(is_full=where is True and not statistic.drops_nan)
    fold = fold_of(statistic)
    reduction, state_dtype = _reduction(statistic, fold, along)
    state_bytes = state_dtype.itemsize
    states = other_axes(axes, x.ndim), _STATES_IN_A_TASK * state_bytes
    # Positions are counted from the chunk lengths along the axes that are reduced.
    own = {axis: chunk_shape(x)[axis] for axis in axes}
    chunks = fit(name, operands, held=[states], along=axes, chunks=own) | own
    result = reduce(
        name,
        reduction,
        other_axes(axes, x.ndim),
        *operands,
        state_dtype=state_dtype,
        dtype=dtype,
        chunks=chunks,
        selectable=range(x.ndim - len(axes)),
        block_id=fold.takes_positions,
        split_every=fan_in(split_every),
        # Only on torch are a chunk's temporaries made a tile at a time.
        extra_bytes=0 if torch_holds(x.dtype) else 2 * chunk_bytes(x),
    )
    return with_axes_kept(name, result, axes) if keepdims else result


def _reduction(statistic: Statistic, fold: Fold, along: ReducedAxes) -> tuple[Reduction, DType]:
    """A state of one field is a plain array, which may be the result as it is."""
    start, finish = partial(_start, statistic, fold, along), partial(_finish, statistic, fold)
    if len(fold.fields) > 1:
        joins = not fold.takes_positions
        return Reduction(start, fold.merge, finish, ignores_chunking=joins), fold.dtype
    dtype = np.dtype(fold.fields[0][1])
    is_final = dtype == statistic.dtype and statistic.initial is None and statistic.name != "mean"
    return Reduction(start, fold.ufunc, None if is_final else finish, ignores_chunking=True), dtype


def _start(
    statistic: Statistic, fold: Fold, along: ReducedAxes, chunk: Any, mask: Any = None, **where: Any
) -> Any:
    members = along.members(chunk, mask, **where)
    members.is_single = statistic.dtype == np.float32
    # With one row to every chunk, the state is updated by pointwise work alone.
    is_row = all(along.steps[i] == chunk.shape[axis] == 1 for i, axis in enumerate(along.axes))
    if is_row and mask is None and torch_holds(chunk.dtype):
        positions = [members.positions(statistic.index_dtype)] if fold.takes_positions else []
        state = fold.lift(chunk, *positions)
    else:
        assert fold.reduce is not None
        state = fold.reduce(members)
    state = {
        name: np.squeeze(each, along.axes) if np.ndim(each) else each
        for name, each in state.items()
    }
    return state if len(state) > 1 else state["value"]


def _finish(statistic: Statistic, fold: Fold, state: Any) -> Any:
    assert fold.finish is not None
    state = state if len(fold.fields) > 1 else {"value": state}
    result = fold.finish(state)
    if fold.takes_positions and statistic.drops_nan:
        result = _as_nanargmax_gives(statistic, fold, state, result)
    if statistic.initial is not None:
        merge = np.multiply if statistic.name == "prod" else fold.ufunc
        result = merge(result, np.asarray(statistic.initial, statistic.dtype))
    return cast(result, statistic.dtype)


def _as_nanargmax_gives(statistic: Statistic, fold: Fold, state: State, positions: Any) -> Any:
    """NumPy refuses a lane of NaN alone, and otherwise lets NaN tie with the losing infinity."""
    if statistic.empty is None and np.any(state["rank"] == 0):
        raise ValueError("All-NaN slice encountered")
    return np.where((state["value"] == fold.fields[0][2]) & (state["rank"] > 0), 0, positions)


def _result_dtype(name: str, x: Lazy, axes: tuple[int, ...], options: dict[str, Any]) -> DType:
    is_empty = any(x.shape[axis] == 0 for axis in axes)
    stand_in = np.ones((1, 0 if is_empty and x.dtype.kind != "O" else 1), x.dtype)
    return numpys_answer(getattr(np, name), stand_in, axis=1, **options).dtype
