"""Interpolation at any points of a grid with several axes, with SciPy's answers."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import torchcubed.lazy as lazy
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.windows.interpolation import interpolated_dtype, neighbours


def on_grid(
    values_at: Callable[[Sequence[np.ndarray]], Lazy],
    x: Lazy,
    coordinates: Sequence[tuple[np.ndarray, np.ndarray]],
    method: str,
    fill: Any,
) -> Lazy:
    """The weighted sum of the corners of the cell of `x` around each new point.

    For each interpolated axis, `coordinates` has the grid's own, which increase, and the new ones,
    which broadcast to the result. `values_at` reads `x` at indices that are shaped like the latter.
    """
    is_one_axis = len(coordinates) == 1
    fill = np.nan if fill is None and is_one_axis else fill  # None extrapolates over several
    dtype = interpolated_dtype(x.dtype, method, *itertools.chain(*coordinates))
    choices, is_outside = [], np.zeros((), bool)
    for old, new in coordinates:
        indices, share = neighbours(old, new, method)
        choices.append(list(zip(indices, (1 - share, share), strict=False)))
        is_outside = is_outside | (new < old[0]) | (new > old[-1])
    total: Any = None
    for corner in itertools.product(*choices):
        picks, weights = zip(*corner, strict=True)
        term = values_at(picks).astype(dtype) * np.asarray(math.prod(weights), dtype)
        total = term if total is None else total + term
    if x.ndim == 1 and x.dtype in ("f8", "i8") and fill != "extrapolate":
        # Here SciPy calls `np.interp`, which gives a point's own value even beside a NaN.
        ((old, new),) = coordinates
        nearest, _ = neighbours(old, new, "nearest")
        total = lazy.where(new != old[nearest[0]], total, values_at(nearest).astype(dtype))
    if fill is None or fill == "extrapolate" or not is_outside.any():
        return total
    return lazy.where(is_outside, dtype.type(fill), total)
