"""The arrays of h5py and netCDF4 as a `FileArray` needs them. Another process opens them anew."""

import os
import posixpath
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from torchcubed.chunks.netcdf.arrays import version_being_read

# Reading or writing whole chunks needs no cache, and netCDF keeps up to 64 MB for each variable.
_SMALL_CACHE = 1 << 20
_LOCK = threading.Lock()


def library_lock() -> Any:
    """The netCDF library crashes if two threads are inside it, be one of them xarray's."""
    return getattr(sys.modules.get("xarray.backends.netCDF4_"), "NETCDF4_PYTHON_LOCK", _LOCK)


def full_path(name: Any) -> str:
    """A local file's absolute path, or a URL without its query, which may be a secret."""
    is_local = isinstance(name, str) and os.path.exists(name)
    return os.path.abspath(name) if is_local else str(name).partition("?")[0]


def chunks_of(variable: Any) -> tuple[int, ...] | None:
    chunks = variable.chunking()
    return tuple(chunks) if isinstance(chunks, list) else None


def names_of(variable: Any) -> tuple[str, ...]:
    """The paths that a netCDF4 variable may have in HDF5, where a dimension may take its name."""
    names = f"_nc4_non_coord_{variable.name}", variable.name
    return tuple(posixpath.join(variable.group().path, name) for name in names)


def shrink_cache(variable: Any) -> tuple[Any, ...] | None:
    """Returns the settings that a netCDF4 variable's cache had, if they were changed."""
    group = variable.group()
    # netCDF opens the dataset again by its name, and would find the dimension that has it.
    if group.disk_format != "HDF5" or not chunks_of(variable) or variable.name in group.dimensions:
        return None
    settings = variable.get_var_chunk_cache()
    variable.set_var_chunk_cache(size=_SMALL_CACHE)
    return settings


@contextmanager
def small_cache(variable: Any) -> Iterator[None]:
    """Restoring the settings also empties the cache."""
    settings = shrink_cache(variable)
    try:
        yield
    finally:
        if settings:
            variable.set_var_chunk_cache(*settings)


class _Handle:
    """The user's own object is read while it is open, as it may hold what the file does not yet."""

    def __init__(self, handle: Any, path: str, names: tuple[str, ...], chunks: Any) -> None:
        self._handle = handle
        self.path, self.names, self.chunks = full_path(path), names, chunks
        self.shape, self.dtype = handle.shape, np.dtype(handle.dtype)
        self._can_reopen = version_being_read(self.path) is not None

    @property
    def lock(self) -> Any:
        return library_lock()

    def __getstate__(self) -> dict[str, Any]:
        if not self._can_reopen:
            raise TypeError(
                f"Another process can't read {self.names[-1]} of {self.path}, which is open for "
                "writing or is not a file on disk. Open it for reading, or compute on threads"
            )
        return vars(self) | {"_handle": None}


class H5pyDataset(_Handle):
    def __init__(self, dataset: Any) -> None:
        file = dataset.file
        # A dataset may have no name, or keep one that has since been given to another.
        is_named = dataset.name is not None and file.get(dataset.name) == dataset
        path = file.filename if is_named and file.driver == "sec2" else f"<{file.filename}>"
        super().__init__(dataset, path, (dataset.name or "a dataset",), dataset.chunks)

    def read(self, key: Any) -> np.ndarray:
        import h5py

        with self.lock:
            if self._handle or not self._can_reopen:
                return np.asarray(self._handle[key])
            with h5py.File(self.path, "r") as file:
                return np.asarray(file[self.names[-1]][key])


class NetCDF4Variable(_Handle):
    """`read` masks and unpacks, if the variable was set to when this was made."""

    def __init__(self, variable: Any) -> None:
        with self.lock:
            path = variable.group().filepath()
            super().__init__(variable, path, names_of(variable), chunks_of(variable))
            self._settings = variable.mask, variable.scale, variable.chartostring

    def read(self, key: Any) -> np.ndarray:
        import netCDF4

        with self.lock:
            if self._is_open():
                return self._read(self._handle, key)
            if not self._can_reopen:
                raise ValueError("it was closed before it was read: compute while it is open")
            with netCDF4.Dataset(self.path) as file:
                return self._read(file[self.names[-1]], key)

    def _is_open(self) -> bool:
        if self._handle is None:
            return False
        group = self._handle.group()
        while group.parent is not None:
            group = group.parent
        return group.isopen()

    def _read(self, variable: Any, key: Any) -> np.ndarray:
        own = variable.mask, variable.scale, variable.chartostring
        _set(variable, *self._settings)
        try:
            with small_cache(variable):
                return np.asanyarray(variable[key or ...])
        finally:
            _set(variable, *own)


def _set(variable: Any, mask: bool, scale: bool, chartostring: bool) -> None:
    variable.set_auto_mask(mask)
    variable.set_auto_scale(scale)
    variable.set_auto_chartostring(chartostring)


class MultiFileVariable(_Handle):
    """A variable of `netCDF4.MFDataset`, which only that library reads."""

    def __init__(self, variable: Any) -> None:
        with self.lock:
            super().__init__(variable, "<an MFDataset>", (variable.name,), None)

    def read(self, key: Any) -> np.ndarray:
        with self.lock, ExitStack() as caches:
            for part in self._handle._recVar:
                caches.enter_context(small_cache(part))
            return np.asanyarray(self._handle[key])
