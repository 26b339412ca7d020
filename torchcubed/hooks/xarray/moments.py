"""Correlation and covariance in one pass over the data, and weights that stay lazy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.recognising import holds_ours, is_ours
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.reductions.covariance import cov_or_corr
from torchcubed.plan.declared import PURE

Original = Callable[..., Any]


@hook("xarray.computation.computation:_cov_corr", "da_a, da_b, weights, dim, ddof, method")
def covariance(
    original: Original,
    da_a: xr.DataArray,
    da_b: xr.DataArray,
    weights: Any = None,
    dim: Any = None,
    ddof: int = 0,
    method: Any = None,
) -> xr.DataArray:
    """xarray's own result, never computed, gives the coordinates, the name and the dtype."""
    result = original(da_a, da_b, weights, dim, ddof, method)
    is_real = da_a.dtype.kind in "iuf" and da_b.dtype.kind in "iuf"
    if weights is not None or not is_real or not holds_ours(da_a.variable, da_b.variable):
        return result
    pair = xr.align(da_a, da_b, join="inner", copy=False)
    if not all(each.size for each in pair):
        return result
    kept = [name for name in dict.fromkeys(pair[0].dims + pair[1].dims) if name in result.dims]
    a, b = ((each.data, each.dims) for each in pair)
    data = cov_or_corr(method, a, b, kept, ddof, result.dtype)
    return result.copy(deep=False, data=xr.Variable(kept, data).transpose(*result.dims).data)


@hook("xarray.computation.weighted:Weighted.__init__", "self, obj, weights")
def weighted(original: Original, self: Any, obj: Any, weights: Any) -> None:
    """Lazy weights are checked as they are computed."""
    if not (isinstance(weights, xr.DataArray) and is_ours(weights.variable._data)):
        original(self, obj, weights)
        return
    if weights.dtype.kind in "fc":
        data = pointwise("weighted", _checked, weights.data, dtype=weights.dtype, traits=PURE)
        weights = weights.copy(deep=False, data=data)
    self.obj, self.weights = obj, weights


def _checked(weights: Any) -> Any:
    if np.any(np.isnan(weights)):
        raise ValueError("`weights` cannot contain missing values: use `weights.fillna(0)`")
    return weights
