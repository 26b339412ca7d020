"""Giving the result of a user's function the dtype that the plan has for it, or refusing to."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchcubed.array_api.array import Array
from torchcubed.devices.dtypes import bfloat16, torch_holds

_FAMILIES = {kind: family for family in ("biufc", "SUT", "m", "M", "V") for kind in family}


class LossyCast(ValueError):
    """A function returned values that the dtype of its result cannot hold."""


def as_declared(values: Any, dtype: np.dtype[Any], label: str) -> Any:
    """An array as `dtype`. Floats may be rounded to fewer bits, but no other value may change."""
    if isinstance(values, np.ma.MaskedArray):
        return _unmasked(values, dtype, label)
    if values.dtype == dtype:
        return values
    given, wanted = _kind(values.dtype), _kind(dtype)
    if not (isinstance(values, Array) and torch_holds(dtype)):
        values = np.asarray(values)
    if "O" in (given, wanted) or _FAMILIES[given] == _FAMILIES[wanted]:
        only_rounds = wanted in "fc" and given in "biuf" + wanted
        if only_rounds or np.can_cast(values.dtype, dtype):
            return values.astype(dtype)
        if (converted := _if_unchanged(values, dtype)) is not None:
            return converted
    elif not values.size:
        return np.empty(values.shape, dtype)
    raise LossyCast(
        f"{label} returned {values.dtype} values that its result's dtype, {dtype}, cannot hold. "
        "Declare the dtype that the function returns (with dtype=, output_dtypes= or the "
        f"template), or convert them in the function with .astype({str(dtype)!r})"
    )


def returning(
    label: str, dtypes: Sequence[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a function, and give its results these dtypes before NumPy can cast them unchecked."""
    found = function(*args, **kwargs)
    results = found if len(dtypes) > 1 else [found]
    arrays = (x if hasattr(x, "dtype") else np.asarray(x) for x in results)
    checked = tuple(
        result if dtype == np.object_ else as_declared(x, dtype, label)
        for result, x, dtype in zip(results, arrays, dtypes, strict=True)
    )
    return checked if len(dtypes) > 1 else checked[0]


def _unmasked(values: np.ma.MaskedArray, dtype: np.dtype[Any], label: str) -> np.ndarray:
    """A chunk has no mask, and the numbers under one mean nothing."""
    if not np.ma.is_masked(values):
        return as_declared(values.data, dtype, label)
    if _kind(dtype) not in "fcmM":
        raise LossyCast(
            f"{label} returned masked values that its result's dtype, {dtype}, cannot hold. "
            "Declare the dtype as a float to get NaN for them, or call .filled() in the function"
        )
    result = np.full(values.shape, "NaT" if dtype.kind in "mM" else np.nan, dtype)
    result[~np.ma.getmaskarray(values)] = as_declared(values.compressed(), dtype, label)
    return result


def _kind(dtype: np.dtype[Any]) -> str:
    return "f" if dtype == bfloat16 else dtype.kind


def _if_unchanged(values: Any, dtype: np.dtype[Any]) -> Any:
    """The values as `dtype`, or None if any of them would differ."""
    if values.dtype.kind == "c":
        if (values.imag != 0).any():
            return None
        return (
            values.real.astype(dtype) if _kind(dtype) == "f" else _if_unchanged(values.real, dtype)
        )
    try:
        with np.errstate(all="ignore"):
            converted = values.astype(dtype)
    except (TypeError, ValueError, OverflowError):
        return None
    if values.dtype.kind == "O" and _kind(dtype) in "fcmM":  # only text would change its meaning
        return None if any(isinstance(x, str | bytes) for x in values.flat) else converted
    comparable = converted.astype(values.dtype) if dtype.kind in "SUTV" else converted
    is_same = (comparable == values) | ((comparable != comparable) & (values != values))
    return converted if is_same.all() else None
