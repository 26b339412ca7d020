"""A netCDF4 variable as that library gives it, masked and unpacked, but with NaN for its mask."""

from typing import Any

import numpy as np

from torchcubed.chunks.netcdf.arrays import FileArray, naming
from torchcubed.chunks.netcdf.libraries import MultiFileVariable, NetCDF4Variable

_MASKING = ("_FillValue", "missing_value", "valid_min", "valid_max", "valid_range")
_PACKING = ("scale_factor", "add_offset")
_EXACT_IN_DOUBLE = 1 << 53


def with_nan(values: Any) -> np.ndarray:
    if values.dtype.kind not in "biufcmM":
        raise TypeError(
            f"{values.dtype} has no NaN to stand for masked values: pass array.filled(value)"
        )
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        kept = np.ma.compressed(values)
        if kept.size and max(-int(kept.min()), int(kept.max())) > _EXACT_IN_DOUBLE:
            raise ValueError(
                "Masked integers are held as float64, which would round those beyond 2**53. Pass "
                "array.filled(value), or call a netCDF4 variable's set_auto_mask(False) first"
            )
    missing = values.dtype.type("NaT") if values.dtype.kind in "mM" else np.nan
    return np.where(np.ma.getmaskarray(values), missing, np.ma.getdata(values))


class UnpackedVariable:
    """A netCDF4 variable with the dtype that reading gives, not that of its packed values."""

    def __init__(self, variable: Any) -> None:
        is_in_one_file = hasattr(variable, "group")
        library = NetCDF4Variable(variable) if is_in_one_file else MultiFileVariable(variable)
        self._library = library
        self._stored = FileArray(library)
        self.shape, self.ndim, self.chunks = library.shape, len(library.shape), library.chunks
        with naming(library):
            sample = library.read((slice(0, 1),) * self.ndim)
        with library.lock:
            declares_mask = bool(set(_MASKING).intersection(variable.ncattrs()))
            self._rules = _rules_of(variable) if is_in_one_file else None
        self.dtype = sample.dtype.newbyteorder("=")
        # Integers stay integers unless the file says that some may be missing.
        self.is_masked = np.ma.isMaskedArray(sample) and self.dtype.kind in (
            "iuf" if declares_mask else "f"
        )
        if self.is_masked:
            self.dtype = np.result_type(self.dtype, np.nan)

    def __getitem__(self, key: Any) -> np.ndarray:
        if self._rules is not None and (stored := self._stored.read_directly(key)) is not None:
            values = _unpacked(stored, self._rules)
        else:
            with naming(self._library):
                values = self._library.read(key)
        if self.is_masked:
            return with_nan(values).astype(self.dtype, copy=False)
        if np.ma.is_masked(values) and self.dtype.kind in "iu":
            raise ValueError(
                f"netCDF4 masks some integers of {self._library.names[-1]}, which declares no "
                "_FillValue. Call its set_auto_mask(False) before from_array to read them as they "
                "are stored"
            )
        return np.asarray(values)


def _rules_of(variable: Any) -> dict[str, Any] | None:
    """The attributes that decide its values, or None if only netCDF4 knows what they mean."""
    import netCDF4

    names, dtype = variable.ncattrs(), variable.datatype
    if not isinstance(dtype, np.dtype) or dtype.kind not in "iuf" or "_Unsigned" in names:
        return None
    dtype = dtype.newbyteorder("=")
    masking = {n: variable.getncattr(n) for n in _MASKING if variable.mask and n in names}
    packing = {n: variable.getncattr(n) for n in _PACKING if variable.scale and n in names}
    if variable.mask and "_FillValue" not in masking:
        if dtype.itemsize == 1:  # its default is masked only in some modes of filling
            return None
        masking["_FillValue"] = dtype.type(netCDF4.default_fillvals[dtype.str[1:]])
    if np.shape(masking.get("valid_range", ())) == (2,):
        masking["valid_min"], masking["valid_max"] = masking.pop("valid_range")
    is_plain = "valid_range" not in masking and all(type(n) is dtype.type for n in masking.values())
    # netCDF4 skips a factor of 1 and an offset of 0, which changes the dtype.
    changes = packing.get("scale_factor", 1), packing.get("add_offset", 0)
    is_plain &= all(isinstance(n, np.floating) for n in packing.values())
    return masking | packing if is_plain and (not packing or changes != (1, 0)) else None


def _unpacked(stored: np.ndarray, rules: dict[str, Any]) -> np.ndarray:
    tests = {"valid_min": np.less, "valid_max": np.greater}
    mask, values = np.ma.nomask, stored
    for name in rules.keys() & _MASKING:
        mask = mask | tests.get(name, np.equal)(stored, rules[name])
    with np.errstate(all="ignore"):  # masked values may overflow
        if "scale_factor" in rules:
            values = values * rules["scale_factor"]
        if "add_offset" in rules:
            values = values + rules["add_offset"]
    return np.ma.masked_array(values, mask)
