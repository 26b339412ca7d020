"""Lazy arrays that read another library's array: one in memory, a masked one, or a file's."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchcubed.compat.internals import Spec, cubed_from_array, normalize_chunks
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.copies import kept
from torchcubed.lazy.grids import cut_as_asked, is_listed
from torchcubed.lazy.lazy_array import MaskedLazyArray
from torchcubed.lazy.operands import on_host, unchosen_spec

__all__ = ["from_array"]

_MASKING_ATTRIBUTES = {"_FillValue", "missing_value", "valid_min", "valid_max", "valid_range"}
# The netCDF library crashes if two threads are inside it.
_NETCDF_LOCK = threading.Lock()


def from_array(
    x: Any, chunks: Any = "auto", asarray: bool | None = None, spec: Spec | None = None
) -> Lazy:
    """A lazy array of the values that an array in memory has now, or of an array on disk.

    >>> rain = np.ma.masked_equal([2, -999, 4], -999)
    >>> float(torchcubed.lazy.from_array(rain, chunks=2, spec=spec).mean())
    3.0

    What a masked array or a netCDF4 variable masks becomes NaN, which reductions leave out.
    """
    spec, x, masked = spec or unchosen_spec(), on_host(x), False
    if isinstance(x, np.ma.MaskedArray):
        masked = np.ma.is_masked(x)
        x = _with_nan(x) if masked else x.data
    elif hasattr(x, "set_auto_maskandscale"):
        x = NetCDFVariable(x)
        masked = x.is_masked
    if isinstance(x, np.ndarray):
        x = kept(x, spec)
    if is_listed(chunks) or isinstance(chunks, Mapping):
        chunks = normalize_chunks(chunks, x.shape, dtype=x.dtype)
    longest = tuple(max(*each, 1) for each in chunks) if is_listed(chunks) else chunks
    result = cut_as_asked(cubed_from_array(x, longest, asarray, spec), chunks)
    if masked:
        result.__class__ = MaskedLazyArray
    return result


def _with_nan(values: Any) -> np.ndarray:
    if values.dtype.kind not in "biufcmM":
        raise TypeError(
            f"{values.dtype} has no NaN to stand for masked values: pass array.filled(value)"
        )
    missing = values.dtype.type("NaT") if values.dtype.kind in "mM" else np.nan
    return np.where(np.ma.getmaskarray(values), missing, np.ma.getdata(values))


class NetCDFVariable:
    """A netCDF4 variable with the dtype that it is read as. Its own is that of packed values."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable
        with _NETCDF_LOCK:
            self.name, self.shape, self.ndim = variable.name, variable.shape, variable.ndim
            sample = variable[(slice(0, 1),) * self.ndim or ...]
            declares_mask = bool(_MASKING_ATTRIBUTES.intersection(variable.ncattrs()))
        self.dtype = np.asarray(sample).dtype
        # Integers stay integers unless the file says that some may be missing.
        self.is_masked = np.ma.isMaskedArray(sample) and self.dtype.kind in (
            "iuf" if declares_mask else "f"
        )
        if self.is_masked:
            self.dtype = np.result_type(self.dtype, np.nan)

    def __getitem__(self, key: Any) -> np.ndarray:
        with _NETCDF_LOCK:
            values = self._variable[key or ...]
        if self.is_masked:
            return _with_nan(values).astype(self.dtype, copy=False)
        if np.ma.is_masked(values) and self.dtype.kind in "iu":
            raise ValueError(
                f"netCDF4 masks some integers of {self.name!r}, which declares no _FillValue. Call "
                "its set_auto_mask(False) before from_array to read them as they are stored"
            )
        return np.asarray(values)
