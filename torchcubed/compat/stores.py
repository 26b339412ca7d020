"""Where Cubed's arrays are stored, and whether two of them may be the same."""

import os
import re
import tempfile
from bisect import bisect_right
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import cubed
import numpy as np
import zarr
from cubed.core.plan import intermediate_store
from cubed.storage.stores import zarr_python_v3
from cubed.storage.zarr import LazyZarrArray
from cubed.utils import is_cloud_storage_path
from zarr.core.sync import sync
from zarr.storage import FsspecStore, ObjectStore, StorePath
from zarr.storage._common import make_store_path

from torchcubed.chunks.draft_store import JOURNALS
from torchcubed.compat.store_locations import FILES, Place, places_of

# The packages whose arrays are in memory, or in files that are not Zarr's.
_NOT_ZARR = {"cubed", "h5netcdf", "h5py", "netCDF4", "pandas", "torch", "torchcubed", "xarray"}


def is_local(target: LazyZarrArray) -> bool:
    return isinstance(target.store, str | os.PathLike) and "://" not in os.fspath(target.store)


class SlottedArray(LazyZarrArray):
    """Holds chunks of uneven sizes, each in a slot: whole stored chunks that no other shares.

    Its own `shape` and `chunks` are those in Zarr. The array that it stands for has `grid`.
    """

    grid: Any  # the planner's `Grid`
    starts: tuple[tuple[int, ...], ...]  # of the slots along each axis, and where the last ends

    @classmethod
    def made_of(cls, target: LazyZarrArray, grid: Any) -> "SlottedArray":
        """Changes `target` in place, as Cubed's plan refers to it from several places."""
        target.__class__ = cls
        assert isinstance(target, cls)
        starts, units = [], []
        for axis, largest in enumerate(grid.largest):
            lengths = np.diff(grid.edges_along(axis))
            # Stored chunks are about as long as the mean, so one long chunk pads no short ones.
            unit = -(-largest // round(largest / lengths.mean())) if largest else 1
            starts.append((0, *(np.cumsum(-(-lengths // unit)) * unit).tolist()))
            units.append(unit)
        target.grid, target.starts, target.chunks = grid, tuple(starts), tuple(units)
        target.shape = tuple(each[-1] for each in starts)
        return target

    def slot_of(self, region: tuple[slice, ...]) -> tuple[slice, ...]:
        """Where a region that lies within one of the uneven chunks is stored."""
        slot = []
        for part, edges, starts in zip(region, self.grid.edges, self.starts, strict=True):
            index = bisect_right(edges, part.start) - 1
            shift = starts[index] - edges[index]
            slot.append(slice(part.start + shift, part.stop + shift))
        return tuple(slot)


def show_slotted_grid(x: Any) -> None:
    """Give a lazy array the shape and chunks that its slots hold, in place of those in Zarr."""
    if isinstance(target := x._zarray, SlottedArray):
        x._shape = tuple(edges[-1] for edges in target.grid.edges)
        x._chunks = tuple(map(target.grid.lengths_along, range(len(x._shape))))


def work_array(spec: Any, name: str, shape: Any, dtype: Any, chunks: Any) -> LazyZarrArray:
    """An array in the work directory, such as Cubed makes for the result of an operation."""
    compressor = "compressor" if cubed.__version__.startswith("0.27") else "compressors"
    options = {compressor: spec.zarr_compressor, "storage_options": spec.storage_options}
    chunks = tuple(max(length, 1) for length in chunks)
    return LazyZarrArray(intermediate_store(spec), shape, dtype, chunks, name, **options)


class StorageComparison:
    """Compares arrays with each other, and asks the file system about each of them only once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, list[Place] | None]] = {}  # with the array, to pin its id
        self._identity = cache(_identity)

    def may_share(self, a: Any, b: Any) -> bool:
        """Whether writing to one array could change the other. True also where that can't be told.

        Each is a `LazyZarrArray`, a Zarr array, Cubed's group of fields, or what `from_array` was
        given. An array in memory, or in a netCDF or HDF5 file, shares nothing with a Zarr array.
        """
        first, second = self._places(a), self._places(b)
        if first is None or second is None:
            known = second if first is None else first
            return known is None or any(map(_may_hold_data, known))
        return any(_overlap(one, other, self._identity) for one in first for other in second)

    def _places(self, array: Any) -> list[Place] | None:
        if id(array) not in self._known:
            self._known[id(array)] = array, _places(array)
        return self._known[id(array)][1]


def address_of(array: Any) -> Place | None:
    """Where an array most likely is, if it is Zarr's. Different addresses prove nothing."""
    return next(iter(_places(array, likeliest=True) or ()), None)


def zarr_store(store: Any, storage_options: dict[str, Any] | None = None) -> Any:
    """What zarr must be given to reach a store as Cubed does, which from 0.28 prefers obstore."""
    if storage_options:
        if not (isinstance(store, str) and "://" in store):
            raise ValueError(f"storage_options are for a store that is a URL, which {store} is not")
        return FsspecStore.from_url(store, storage_options=storage_options)
    if isinstance(store, str) and store.startswith("file://"):  # fsspec would make no directories
        return as_store(os.path.expanduser(store.removeprefix("file://")))
    obstore = getattr(zarr_python_v3, "obstore", None)
    if obstore and isinstance(store, str) and is_cloud_storage_path(store):
        return ObjectStore(obstore.store.from_url(store))
    return as_store(store)


def as_store(store: Any) -> Any:
    """Recent versions of zarr read text as a URL, and would cut a local path at these marks."""
    is_cut = isinstance(store, str) and "://" not in store and re.search("[#?;]", store)
    return Path(store) if is_cut else store


def key_in_work_dir(spec: Any, name: str) -> Callable[[], StorePath]:
    """What opens, in any process, a key that outlives this process's own folder."""
    if spec.intermediate_store is not None:
        return partial(_key_in, spec.intermediate_store, None, name)
    work_dir = os.fspath(spec.work_dir or tempfile.gettempdir())
    return partial(_key_in, work_dir, spec.storage_options if "://" in work_dir else None, name)


def _key_in(store: Any, storage_options: dict[str, Any] | None, name: str) -> StorePath:
    return sync(make_store_path(zarr_store(store, storage_options))) / name


def _places(array: Any, *, likeliest: bool = False) -> list[Place] | None:
    if isinstance(array, LazyZarrArray | zarr.Array | zarr.Group):
        return places_of(array.store, array.path or "", likeliest=likeliest)
    if isinstance(array, dict):
        fields = [_places(field, likeliest=likeliest) for field in array.values()]
        return None if None in fields else [place for each in fields for place in each or ()]
    if array is None or isinstance(array, np.ndarray | np.generic):
        return []
    package = type(array).__module__.partition(".")[0]
    if package == "xarray":
        for name in ("_variable", "_data", "_array", "array"):
            if (inner := getattr(array, name, None)) is not None:
                return _places(inner, likeliest=likeliest)
    return [] if package in _NOT_ZARR else None


def _may_hold_data(place: Place) -> bool:
    return place.realm != FILES or _identity(place.parts) is not False


def _overlap(one: Place, other: Place, identity_of: Callable[[tuple[str, ...]], Any]) -> bool:
    short, long = sorted((one.parts, other.parts), key=len)
    if one.realm == other.realm:
        if long[: len(short)] == short:
            return JOURNALS not in long[len(short) :]  # a stage is no part of its target
        # Bind mounts, and file systems that ignore case, give one directory several real paths.
        identity = one.realm == FILES and identity_of(one.parts)
        return bool(identity) and identity == identity_of(other.parts)
    # A server or a mount shows the keys of another realm below a prefix of its own.
    if all(place.is_remote or place.realm == FILES for place in (one, other)):
        return long[len(long) - len(short) :] == short
    return False


def _identity(parts: tuple[str, ...]) -> tuple[int, int] | bool | None:
    """The device and inode of a local path. False if nothing is there, and None if unknown."""
    try:
        status = os.stat(os.path.join(*parts))
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return status.st_dev, status.st_ino
