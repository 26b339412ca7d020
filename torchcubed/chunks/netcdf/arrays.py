"""An array of a netCDF or HDF5 file, read by offset where that is safe and else by its library."""

import os
import threading
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from torchcubed.chunks.errors import UnusualChunkError, explain
from torchcubed.chunks.files import SUPPORTED, Extent
from torchcubed.chunks.netcdf import classic
from torchcubed.chunks.netcdf.strided import Strided
from torchcubed.chunks.regions import Region, Shape, shape_of
from torchcubed.devices.buffers import host_array
from torchcubed.devices.dtypes import native

if SUPPORTED:
    import fcntl
if TYPE_CHECKING:
    from torchcubed.chunks.netcdf.chunked import Chunked

# The oldest lists of offsets are dropped beyond so many bytes, but a step may be reading several.
_KEPT_BYTES, _FEWEST_KEPT, _BYTES_OF_AN_ENTRY = 8 << 20, 32, 2000


class Library(Protocol):
    """One array, as the library that opened its file sees it."""

    path: str
    names: tuple[str, ...]  # its path in the file, after any other that HDF5 may know it by
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape | None

    @property
    def lock(self) -> AbstractContextManager[Any]:
        """Keeps other threads out of HDF5, of which h5py and netCDF4 may share one copy."""

    def read(self, key: Any) -> np.ndarray:
        """The stored values. It leaves no chunks in the library's cache."""


class Version(NamedTuple):
    """Tells a file from what replaces or changes it, also on another machine that mounts it."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class FileArray:
    """Make it while the library has the file open. Threads may share it."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.shape, self.ndim, self.chunks = library.shape, len(library.shape), library.chunks
        self.dtype = native(library.dtype)
        is_wanted = SUPPORTED and self.dtype.kind in "iufc"
        self._version = version_being_read(library.path) if is_wanted else None
        # Some file systems keep times to the second, so each opening gets its own list.
        self._key = uuid.uuid4().hex

    @property
    def direct(self) -> bool:
        return self._version is not None

    def __getitem__(self, key: Any) -> np.ndarray:
        values = self.read_directly(key)
        if values is not None:
            return values
        with naming(self.library):
            values = self.library.read(key)
        return values.astype(native(values.dtype), copy=False)

    def read_directly(self, key: Any) -> np.ndarray | None:
        """Read from the file by offset. None leaves the read to the library that opened it."""
        region = _region_of(key, self.shape)
        if region is None or self._version is None:
            return None
        try:
            descriptor = os.open(self.library.path, os.O_RDONLY)
        except OSError:
            return None
        try:
            if Version.of(os.fstat(descriptor)) != self._version or _has_writer(descriptor):
                return None
            if (stored := _LOCATIONS.get(self._key, descriptor, self.library)) is None:
                return None
            out = host_array(shape_of(region), self.dtype)
            stored.read_into(Extent(descriptor, 0, self._version.size), region, out)
            return out if stored.dtype.isnative else out.byteswap(inplace=True)
        except UnusualChunkError:
            return None
        except OSError as error:
            explain(error, f"Can't read {self.library.path}")
            raise
        except ValueError as error:
            explain(error, f"The file {self.library.path} is damaged; restore it or fetch it again")
            raise
        finally:
            os.close(descriptor)


@contextmanager
def naming(library: Library) -> Iterator[None]:
    """The libraries' own errors, such as "NetCDF: HDF error", name neither file nor array."""
    try:
        yield
    except Exception as error:
        explain(error, f"Can't read {library.names[-1]} of {library.path}")
        raise


def version_being_read(path: str) -> Version | None:
    """The version of the file at `path`, if this process has it open, and only for reading.

    netCDF4 does not say how it opened a file, nor whether that file still has its name.
    """
    try:
        status, descriptors = os.stat(path), os.listdir("/dev/fd")
    except (OSError, ValueError):
        return None
    modes, replaced = set(), f"{os.path.realpath(path)} (deleted)"
    for descriptor in map(int, descriptors):
        with suppress(OSError):  # closed since it was listed
            other = os.fstat(descriptor)
            if os.path.samestat(status, other):
                modes.add(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE)
            elif not other.st_nlink and os.readlink(f"/dev/fd/{descriptor}") == replaced:
                return None
    return Version.of(status) if modes == {os.O_RDONLY} else None


def _has_writer(descriptor: int) -> bool:
    """HDF5 locks a file that it writes. The shared lock ends when the descriptor is closed."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:  # any other says that the file system has no locks
        return isinstance(error, BlockingIOError)
    return False


def _region_of(key: Any, shape: Shape) -> Region | None:
    """The region that a key selects. None if it is empty, or not one plain slice for each axis."""
    if not (isinstance(key, tuple) and len(key) == len(shape) > 0):
        return None
    if not all(isinstance(part, slice) and part.step in (None, 1) for part in key):
        return None
    region = tuple(slice(*part.indices(n)[:2]) for part, n in zip(key, shape, strict=True))
    return region if min(shape_of(region)) > 0 else None


class _Locations:
    """Where the values of the arrays that this process has read lately are in their files."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._known: OrderedDict[str, Strided | Chunked | None] = OrderedDict()
        self._nbytes = 0
        self._lock, self._listing = threading.Lock(), threading.Lock()

    def get(self, key: str, descriptor: int, library: Library) -> "Strided | Chunked | None":
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
                return self._known[key]
        with self._listing:
            with self._lock:
                if key in self._known:
                    return self._known[key]
            found = _locate(descriptor, library)
            with self._lock:
                self._known[key] = found
                self._nbytes += _size_of(found)
                while self._nbytes > _KEPT_BYTES and len(self._known) > _FEWEST_KEPT:
                    self._nbytes -= _size_of(self._known.popitem(last=False)[1])
            return found


def _size_of(found: "Strided | Chunked | None") -> int:
    return _BYTES_OF_AN_ENTRY + (found.index_bytes if found else 0)


def _locate(descriptor: int, library: Library) -> "Strided | Chunked | None":
    found: Strided | Chunked | None = None
    with open(descriptor, "rb", closefd=False) as file:
        if file.read(4) in classic.MAGIC:
            with suppress(LookupError, ValueError):
                found = classic.locate(file, library.names[-1].lstrip("/"))
        else:
            from torchcubed.chunks.netcdf import hdf5  # importing h5py takes a while

            # h5py has errors of many types for a file that it can't follow.
            with library.lock, suppress(Exception):
                found = hdf5.locate(file, library.names)
    # A netCDF variable may be stored shorter than its unlimited dimension.
    agrees = found and found.shape == library.shape and native(found.dtype) == native(library.dtype)
    return found if agrees else None


_LOCATIONS = _Locations()
if SUPPORTED:
    os.register_at_fork(after_in_child=_LOCATIONS.reset)
