"""The variables that xarray's netCDF engines have opened, as `FileArray`s."""

import copy
from typing import Any

import numpy as np
from xarray.backends import BackendArray
from xarray.backends.h5netcdf_ import H5NetCDFArrayWrapper
from xarray.backends.netCDF4_ import NetCDF4ArrayWrapper
from xarray.backends.scipy_ import ScipyArrayWrapper
from xarray.core import indexing

from torchcubed.chunks.netcdf.arrays import FileArray
from torchcubed.chunks.netcdf.libraries import chunks_of, full_path, names_of, small_cache


def file_array(wrapper: Any) -> FileArray | None:
    """Types are compared exactly, since a subclass may read in another way."""
    engine = _ENGINES.get(type(wrapper))
    return FileArray(engine(wrapper)) if engine else None


def with_file_array(array: Any) -> Any:
    """A copy of xarray's nest of lazy wrappers, in which the innermost reads a `FileArray`."""
    if stored := file_array(array):
        return _Backend(stored)
    is_xarrays = type(array).__module__.startswith("xarray.")
    inner = getattr(array, "array", None) if is_xarrays else None
    if inner is None or (changed := with_file_array(inner)) is inner:
        return array
    array = copy.copy(array)
    array.array = changed
    return array


class _Backend(BackendArray):
    def __init__(self, stored: FileArray) -> None:
        self.stored, self.shape, self.dtype = stored, stored.shape, stored.library.dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        slices = tuple(slice(n, n + 1) if isinstance(n, int) else n for n in key)
        values = self.stored[slices].astype(self.dtype, copy=False)
        return values.squeeze(tuple(axis for axis, n in enumerate(key) if isinstance(n, int)))


class _Engine:
    chunks: tuple[int, ...] | None = None
    names: tuple[str, ...]

    def __init__(self, wrapper: Any, source: Any) -> None:
        self.wrapper, self.shape, self.dtype = wrapper, wrapper.shape, np.dtype(wrapper.dtype)
        self.path = full_path(source)

    @property
    def lock(self) -> Any:
        return self.wrapper.datastore.lock

    def read(self, key: Any) -> np.ndarray:
        return np.asarray(self.wrapper[indexing.OuterIndexer(key)])


class _NetCDF4(_Engine):
    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper, wrapper.datastore._filename)
        with self.lock:
            variable = wrapper.get_array(needs_lock=False)
            self.names, self.chunks = names_of(variable), chunks_of(variable)

    def read(self, key: Any) -> np.ndarray:
        if self.chunks is None or self.wrapper.datastore.is_remote:
            return super().read(key)
        with self.lock, small_cache(variable := self.wrapper.get_array(needs_lock=False)):
            return np.asarray(variable[key])


class _H5NetCDF(_Engine):
    """It opens the dataset for each read, so no cache lasts."""

    def __init__(self, wrapper: Any) -> None:
        with wrapper.datastore.lock:
            variable = wrapper.get_array(needs_lock=False)
            file = variable._root._h5file
            is_plain_file = getattr(file, "driver", None) == "sec2"
            self.names, self.chunks = (variable._h5path,), variable.chunks
            self._is_short = variable._h5ds.shape != wrapper.shape and wrapper.dtype.kind in "iuf"
        name = wrapper.datastore._filename
        super().__init__(wrapper, name if is_plain_file else f"<{name}>")

    def read(self, key: Any) -> np.ndarray:
        if not self._is_short:
            return super().read(key)
        # To pad a variable that is shorter than its dimension, h5netcdf would load all of it.
        wanted = [np.arange(length)[part] for part, length in zip(key, self.shape, strict=True)]
        with self.lock:
            dataset = self.wrapper.get_array(needs_lock=False)._h5ds
            values = np.full(list(map(len, wanted)), dataset.fillvalue, self.dtype)
            is_stored = [each < n for each, n in zip(wanted, dataset.shape, strict=True)]
            found = [each[chosen] for each, chosen in zip(wanted, is_stored, strict=True)]
            if all(map(len, found)):
                box = dataset[tuple(slice(each.min(), each.max() + 1) for each in found)]
                values[np.ix_(*is_stored)] = box[np.ix_(*(each - each.min() for each in found))]
        return values


class _Scipy(_Engine):
    def __init__(self, wrapper: Any) -> None:
        file = wrapper.datastore.ds
        # A file object, or a file that SciPy has decompressed, need not hold the bytes of its path.
        super().__init__(wrapper, file.filename if file.use_mmap else "<a file object>")
        self.names = (wrapper.variable_name,)


_ENGINES: dict[type, type[Any]] = {
    NetCDF4ArrayWrapper: _NetCDF4,
    H5NetCDFArrayWrapper: _H5NetCDF,
    ScipyArrayWrapper: _Scipy,
}
