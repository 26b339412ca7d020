"""Asking h5py where the values of a dataset are. Whatever is unexpected gives None."""

import math
from collections.abc import Sequence
from typing import Any, BinaryIO

import h5py
import numpy as np

from torchcubed.chunks.netcdf.chunked import Chunked
from torchcubed.chunks.netcdf.filters import DEFLATE, FLETCHER32, SHUFFLE
from torchcubed.chunks.netcdf.strided import Strided, dense_strides

# The offsets of more would take too much memory, and too long to list.
_MOST_CHUNKS = 1 << 20
_LARGEST_CHUNK, _LARGEST_OVERHEAD = (1 << 31) - 1, 1 << 16


def locate(file: BinaryIO, names: Sequence[str]) -> Strided | Chunked | None:
    """Where the values lie in an HDF5 file, for the first of `names` that it has.

    Given a file object, HDF5 neither locks the file nor shares it with the user's own handles.
    """
    with h5py.File(file, "r") as root:
        dataset = next((found for name in names if (found := _linked(root, name))), None)
        # Versions of HDF5 disagree on whether offsets count a user block.
        if not isinstance(dataset, h5py.Dataset) or root.userblock_size or not _is_plain(dataset):
            return None
        settings, shape, dtype = dataset.id.get_create_plist(), dataset.shape, dataset.dtype
        if settings.get_layout() == h5py.h5d.CHUNKED:
            return _chunked(dataset, settings)
        is_here = settings.get_layout() == h5py.h5d.CONTIGUOUS and not settings.get_external_count()
        if is_here and dataset.id.get_storage_size() == dataset.nbytes:
            offset = dataset.id.get_offset()
            return Strided(shape, dtype, offset, dense_strides(shape, dtype.itemsize))
        return None


def _linked(found: Any, path: str) -> Any:
    """The object at `path`, by hard links only, since another kind may lead to another file."""
    for name in filter(None, path.split("/")):
        if not isinstance(found.get(name, getlink=True), h5py.HardLink):
            return None
        found = found[name]
    return found


def _is_plain(dataset: Any) -> bool:
    """Whether a dataset's bytes are as in NumPy. HDF5 also has, say, 12-bit integers in 16 bits."""
    dtype = np.dtype(dataset.dtype.str)
    return dtype.kind in "iufc" and dataset.id.get_type().equal(h5py.h5t.py_create(dtype))


def _chunked(dataset: Any, settings: Any) -> Chunked | None:
    shape, dtype, chunks = dataset.shape, dataset.dtype, dataset.chunks
    listed = [settings.get_filter(index) for index in range(settings.get_nfilters())]
    filters = tuple(number for number, *_ in listed)
    counts = [-(-length // chunk) for length, chunk in zip(shape, chunks, strict=True)]
    nbytes = math.prod(chunks) * dtype.itemsize
    if (
        filters not in _PIPELINES
        or any(number == SHUFFLE and given != (dtype.itemsize,) for number, _, given, _ in listed)
        # A file may leave partial chunks unfiltered, and after a shuffle alone nothing shows that.
        or (filters == (SHUFFLE,) and any(map(int.__mod__, shape, chunks)))
        # HDF5 lists wrong coordinates from the index that its newest format has for this case.
        or (dataset.maxshape.count(None) == 1 and dataset.maxshape[0] is not None)
        or math.prod(counts) > _MOST_CHUNKS
        or nbytes > _LARGEST_CHUNK
    ):
        return None
    offsets, sizes = np.zeros(counts, np.int64), np.zeros(counts, np.uint32)
    most_bytes = nbytes + nbytes // 4 + _LARGEST_OVERHEAD

    def note(chunk: Any) -> bool | None:
        """Anything but None ends the listing."""
        coords = tuple(map(int.__floordiv__, chunk.chunk_offset, chunks))
        if offsets[coords] or not chunk.byte_offset or chunk.size > most_bytes:
            return True
        offsets[coords], sizes[coords] = chunk.byte_offset, 0 if chunk.filter_mask else chunk.size
        return None

    if dataset.id.chunk_iter(note) or _overlap(offsets[sizes > 0], sizes[sizes > 0]):
        return None
    return Chunked(shape, dtype, chunks, filters, offsets, sizes)


def _overlap(offsets: np.ndarray, sizes: np.ndarray) -> bool:
    """A sign of damage to the index, which has no checksum in older files."""
    order = np.argsort(offsets)
    return bool((np.diff(offsets[order]) < sizes[order[:-1]]).any())


# netCDF adds its checksum first, and h5py last.
_PIPELINES = {
    (*before, *compression, *after)
    for compression in [(), (SHUFFLE,), (DEFLATE,), (SHUFFLE, DEFLATE)]
    for before, after in [((), ()), ((FLETCHER32,), ()), ((), (FLETCHER32,))]
}
