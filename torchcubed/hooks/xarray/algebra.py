"""xarray's `dot`, `weighted` and `polyfit`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torchcubed import lazy
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.quantities import is_quantity, magnitude_of
from torchcubed.hooks.xarray.recognising import holds_ours, is_ours


@hook("xarray.core.duck_array_ops:einsum", "*args, **kwargs")
def einsum(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """opt_einsum would split it into transposes and products, which fuse less well."""
    if any(map(is_quantity, args)) and holds_ours(*map(magnitude_of, args)):
        return np.einsum(*args)  # pint multiplies the units
    if not holds_ours(*args):
        return original(*args, **kwargs)
    return lazy.einsum(
        *args, **{name: kwargs[name] for name in kwargs.keys() & {"dtype", "casting"}}
    )


@hook("xarray.core.duck_array_ops:least_squares", "lhs, rhs, rcond, skipna")
def least_squares(
    original: Callable[..., Any], lhs: Any, rhs: Any, *args: Any, **kwargs: Any
) -> Any:
    return (lazy.least_squares if is_ours(rhs) else original)(lhs, rhs, *args, **kwargs)


@hook("xarray.computation.fit:polyfit", "obj, dim, deg, skipna, rcond, w, full, cov")
def polyfit(
    original: Callable[..., Any],
    obj: Any,
    dim: Any,
    deg: int,
    skipna: bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Unless told whether to skip NaN, xarray reads the whole array to see if there is any."""
    skipna = True if skipna is None and holds_ours(obj) else skipna
    return original(obj, dim, deg, skipna, *args, **kwargs)
