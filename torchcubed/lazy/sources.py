"""Lazy arrays that read another library's array: one in memory, a masked one, or a file's."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchcubed.chunks.netcdf.arrays import FileArray
from torchcubed.chunks.netcdf.libraries import H5pyDataset
from torchcubed.chunks.netcdf.unpacking import UnpackedVariable, with_nan
from torchcubed.compat.internals import Spec, cubed_from_array, normalize_chunks, to_chunksize
from torchcubed.lazy.build import Lazy, Shape, fitted_chunks
from torchcubed.lazy.chunking import consolidated, rechunked
from torchcubed.lazy.dask.recognising import adopted, is_dasks
from torchcubed.lazy.fitting import CHUNKS_IN_A_TASK
from torchcubed.lazy.grids import cut_as_asked, is_listed
from torchcubed.lazy.lazy_array import MaskedLazyArray
from torchcubed.lazy.operands import default_chunks, on_host, unchosen_spec
from torchcubed.lazy.source_copies import kept

__all__ = ["from_array"]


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
    if is_dasks(x):
        result = adopted(x, spec)
        return result if isinstance(chunks, str) and chunks == "auto" else result.rechunk(chunks)
    if isinstance(x, np.ma.MaskedArray):
        masked = np.ma.is_masked(x)
        x = with_nan(x) if masked else x.data
    elif hasattr(x, "set_auto_maskandscale"):
        x = UnpackedVariable(x)
        masked = x.is_masked
    elif type(x).__module__ == "h5py._hl.dataset" and type(x).__name__ == "Dataset":
        x = FileArray(H5pyDataset(x))
    if isinstance(x, np.ndarray):
        x = kept(x, spec)
    if is_listed(chunks) or isinstance(chunks, Mapping):
        chunks = normalize_chunks(chunks, x.shape, dtype=x.dtype)
    longest = tuple(max(*each, 1) for each in chunks) if is_listed(chunks) else chunks
    if isinstance(x, FileArray | UnpackedVariable):
        result = from_file(x, _automatic(x, spec) if longest == "auto" else longest, spec)
    else:
        result = cubed_from_array(x, longest, asarray, spec)
    result = cut_as_asked(result, chunks)
    if masked:
        result.__class__ = MaskedLazyArray
    return result


def from_file(x: FileArray | UnpackedVariable, chunks: Any, spec: Spec) -> Lazy:
    """Chunks that cut the stored ones are made from those, which are then decoded just once."""
    lengths = to_chunksize(normalize_chunks(chunks, x.shape, dtype=x.dtype))
    stored = fitted_chunks(x.chunks or lengths, x.shape)
    if not all(x.shape) or all(map(operator.ge, lengths, stored)):
        return cubed_from_array(x, lengths, spec=spec)
    return rechunked(cubed_from_array(x, stored, spec=spec), lengths)


def _automatic(x: FileArray | UnpackedVariable, spec: Spec) -> Shape:
    """As many whole stored chunks as suit a task, or else a part of one."""
    if not (x.chunks and all(x.shape)):
        return default_chunks(x.shape, x.dtype, spec)
    stored = fitted_chunks(x.chunks, x.shape)
    if CHUNKS_IN_A_TASK * math.prod(stored) * x.dtype.itemsize > spec.allowed_mem:
        return default_chunks(stored, x.dtype, spec)
    room = math.prod(default_chunks(x.shape, x.dtype, spec))
    return consolidated(stored, x.shape, room, range(x.ndim))
