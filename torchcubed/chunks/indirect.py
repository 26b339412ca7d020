"""Reading and writing through zarr, for every store and layout."""

import itertools

import numpy as np
import zarr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, RangeByteRequest, Store
from zarr.buffer import cpu
from zarr.storage import FsspecStore, StorePath, WrapperStore

from torchcubed.chunks.compressors import blosc_decoded_size, check_size
from torchcubed.chunks.encoding import Allocate
from torchcubed.chunks.errors import explain, lost_chunk
from torchcubed.chunks.layout import (
    PLAIN_KINDS,
    codecs_of,
    config_of,
    directory_of,
    is_scratch,
    stored_chunks,
)
from torchcubed.chunks.locks import exclusive
from torchcubed.chunks.regions import Region, overlaps, shape_of
from torchcubed.devices.dtypes import native

_MOST_KEYS_NAMED = 8
# Enough for the reads and the writes that tasks keep in flight. botocore's default is ten.
_S3_CONNECTIONS = 128


class IndirectArray:
    def __init__(self, array: zarr.Array) -> None:
        self._array = array = _with_many_connections(array)
        self._for_wholes: zarr.Array
        self._checked = self._for_parts = self._for_wholes = _checked(array, is_complete=False)
        if is_scratch(array):
            self._checked = _checked(array, is_complete=True)
        else:
            self._for_wholes = array  # so that damage may be overwritten
        self._chunks = stored_chunks(array)
        self._directory = None if array.read_only else directory_of(array)
        self._dtype = native(array.dtype)

    def read(self, region: Region, allocate: Allocate) -> np.ndarray:
        try:
            if self._dtype.kind not in PLAIN_KINDS:
                return self._as_array(self._checked[region])
            out = allocate(shape_of(region), self._dtype)
            self._checked.get_basic_selection(region, out=cpu.NDBuffer.from_numpy_array(out))
        except Exception as error:
            explain(error, f"Can't read {self._describe(region)}")
            raise
        return out

    async def read_async(self, region: Region, allocate: Allocate) -> np.ndarray:
        array = self._checked._async_array
        try:
            if self._dtype.kind not in PLAIN_KINDS or not region:
                return self._as_array(await array.getitem(region))
            out = allocate(shape_of(region), self._dtype)
            await array.get_orthogonal_selection(region, out=cpu.NDBuffer.from_numpy_array(out))
        except Exception as error:
            explain(error, f"Can't read {self._describe(region)}")
            raise
        return out

    def write(self, region: Region, data: np.ndarray) -> None:
        if not self._array.compressors:
            data = data.copy()  # a store in memory would keep the very buffer
        shared = self._shared_chunks(region)
        array = self._for_parts if shared else self._for_wholes
        try:
            with exclusive(shared, are_files=self._directory is not None):
                array[region] = data
        except Exception as error:
            explain(error, f"Can't write {self._describe(region)}")
            raise

    def _as_array(self, values: object) -> np.ndarray:
        return np.asarray(values, self._dtype)

    def _shared_chunks(self, region: Region) -> list[str]:
        """The stored chunks that `region` covers only in part."""
        if self._chunks is None:
            return []
        parts = overlaps(region, self._chunks, self._array.shape)
        prefix = self._directory or f"{self._array.path}/"
        key_of = self._array.metadata.encode_chunk_key
        return [prefix + key_of(part.coords) for part in parts if not part.complete]

    def _describe(self, region: Region) -> str:
        bounds = ", ".join(f"{part.start}:{part.stop}" for part in region)
        name = str(self._array.store_path).rstrip("/")
        if self._chunks is None:
            return f"[{bounds}] of {name}"
        parts = overlaps(region, self._chunks, self._array.shape)
        paths = [
            f"{name}/{self._array.metadata.encode_chunk_key(part.coords)}"
            for part in itertools.islice(parts, _MOST_KEYS_NAMED)
        ]
        more = ", ..." if next(parts, None) else ""
        return f"[{bounds}] at {', '.join(paths)}{more}"


def _with_many_connections(array: zarr.Array) -> zarr.Array:
    """The array through a twin of its s3fs file system, unless the user has set a pool's size."""
    store = array.store
    if type(array) is not zarr.Array or type(store) is not FsspecStore:
        return array
    system = store.fs
    if type(system).__name__ != "S3FileSystem" or "max_pool_connections" in system.config_kwargs:
        return array
    if (twin := vars(system).get("_torchcubed_twin")) is None:
        config = system.config_kwargs | {"max_pool_connections": _S3_CONNECTIONS}
        options = system.storage_options | {"config_kwargs": config, "skip_instance_cache": True}
        twin = system._torchcubed_twin = type(system)(*system.storage_args, **options)
        twin.dircache = system.dircache  # so that a write through either updates both listings
    wide = FsspecStore(twin, store.read_only, store.path, store.allowed_exceptions)
    return zarr.Array(
        zarr.AsyncArray(array.metadata, StorePath(wide, array.path), config_of(array))
    )


def _checked(array: zarr.Array, *, is_complete: bool) -> zarr.Array:
    if type(array) is not zarr.Array:
        return array
    outermost, _ = codecs_of(array)[-1]
    path = StorePath(CheckedStore(array.store, outermost == "blosc", is_complete), array.path)
    return zarr.Array(zarr.AsyncArray(array.metadata, path, config_of(array)))


# Catching the damage that zarr would take for a missing chunk, or hand to Blosc unchecked.


class CheckedStore(WrapperStore[Store]):
    """The store of one array's chunks. `blosc` says that Blosc is their outermost codec."""

    def __init__(self, store: Store, blosc: bool = False, is_complete: bool = False) -> None:
        super().__init__(store)
        self._is_complete = is_complete  # every chunk has been written
        self._blosc = blosc

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        value = await self._store.get(key, prototype, byte_range)
        if value is None:
            if self._is_complete:
                raise lost_chunk()
            return None
        if isinstance(byte_range, RangeByteRequest):
            check_size(len(value), byte_range.end - byte_range.start)
        elif not len(value):
            raise ValueError("it is empty")
        elif self._blosc and byte_range is None:
            blosc_decoded_size(value.as_numpy_array())
        return value
