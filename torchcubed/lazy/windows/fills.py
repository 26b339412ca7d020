"""Filling gaps from the nearest values along an axis."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from torchcubed.array_api.running import continued
from torchcubed.lazy.aggregations.folds import Fold, State
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import as_lazy, spec_of
from torchcubed.lazy.windows.boundaries import along
from torchcubed.lazy.windows.carries import scan
from torchcubed.plan.declared import PURE


def push(x: Any, n: int | None = None, axis: int = -1, *, backward: bool = False) -> Lazy:
    """Replace each NaN or NaT with the last value before it, if that is at most `n` places away.

    >>> x = cubed.asarray([1.0, np.nan, np.nan, 4.0], chunks=2, spec=spec)
    >>> torchcubed.lazy.push(x, 1).compute().tolist()
    [1.0, 1.0, nan, 4.0]
    """
    x = as_lazy(x, spec_of(x))
    axis = normalize_axis_index(axis, x.ndim)
    if n is not None and n < 0:
        raise ValueError(f"the limit of a fill cannot be negative, as {n} is")
    if x.dtype.kind not in "fcmMO" or n == 0:
        return x
    limit = None if n is None or n >= x.shape[axis] - 1 else n
    fold = last_value(x.dtype, limit is not None)._replace(finish=partial(_within, limit))
    return scan(
        "bfill" if backward else "ffill", fold, x, axis=axis, dtype=x.dtype, backward=backward
    )


def interpolate_gaps(
    x: Lazy, coordinates: np.ndarray, axis: int, limit: int | None, max_gap: float | None
) -> Lazy:
    """Put each NaN on the line between the values around it.

    Only the first `limit` of each gap are filled, and none of a gap that is wider than `max_gap`.
    """
    label, places = "interpolate_na", along(coordinates, axis, x.ndim)
    sides = []
    for backward in (False, True):
        fold = last_value(x.dtype, limit is not None and not backward, ("place", "f8"))
        sides.append(scan(label, fold, x, places, axis=axis, dtype=fold.dtype, backward=backward))
    return pointwise(
        label, partial(_between, limit, max_gap), *sides, places, dtype=x.dtype, traits=PURE
    )


def last_value(dtype: Any, aged: bool = False, *more: tuple[str, str]) -> Fold:
    """The last value that is not missing, and with `aged` how many places ago that was."""
    fields = (("value", dtype), *([("age", "i8")] if aged else []), *more)
    return Fold(partial(_lift, aged), _merge, None, fields, by_rows=_filled_by_rows)


def _lift(aged: bool, x: Any, places: Any = None) -> State:
    state = {"value": x} if places is None else {"value": x, "place": places}
    return state | {"age": (x != x).astype("i8")} if aged else state


def _merge(a: State, b: State) -> State:
    is_gap = b["value"] != b["value"]
    return {
        name: np.where(is_gap, a[name] + b[name] if name == "age" else a[name], b[name])
        for name in a
    }


def _filled_by_rows(state: State, axis: int, carry: State | None) -> State:
    value = state["value"]
    return {
        name: continued(each, value, axis, carry[name] if carry else None, adds=name == "age")
        for name, each in state.items()
    }


def _within(limit: int | None, state: State) -> Any:
    value = state["value"]
    if limit is None:
        return value
    missing = np.array("NaT" if value.dtype.kind in "mM" else np.nan, value.dtype)[()]
    return np.where(state["age"] <= limit, value, missing)


def _between(limit: int | None, max_gap: float | None, left: State, right: State, at: Any) -> Any:
    low, high = (side["value"].astype("f8") for side in (left, right))
    gap = right["place"] - left["place"]
    filled = on_line(low, high, (at - left["place"]) / gap)
    if limit is not None:
        filled = np.where(left["age"] <= limit, filled, np.nan)
    if max_gap is not None:
        filled = np.where(gap <= max_gap, filled, np.nan)
    return np.where(gap == 0, low, filled)


def on_line(low: Any, high: Any, share: Any) -> Any:
    """So far from `low` to `high`. As in `np.interp`, it is infinite if one of them is."""
    rise = high - low
    return np.where(np.isfinite(rise), low + share * rise, (1 - share) * low + share * high)
