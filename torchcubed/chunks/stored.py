"""A Zarr array as tasks use it: regions in and out, by the quickest path that is safe."""

import asyncio
from contextlib import suppress

import numpy as np
import zarr

from torchcubed.chunks.direct import DirectArray
from torchcubed.chunks.encoding import Allocate
from torchcubed.chunks.errors import UnusualChunkError
from torchcubed.chunks.indirect import IndirectArray
from torchcubed.chunks.layout import directory_of, encoding_of, is_scratch
from torchcubed.chunks.regions import (
    Region,
    Selection,
    Shape,
    enclosing,
    is_region,
    select,
    shape_of,
)
from torchcubed.chunks.unfinished import marks_of, overlap
from torchcubed.devices.buffers import host_array
from torchcubed.devices.dtypes import native


class StoredArray:
    """Looks at the metadata once, so make one for each computation. Threads may share it.

    A region has a slice for each axis, with a start and a stop within the array and no step.
    A read also takes a `Selection`. With `checks_marks` it refuses a region that a write has left
    half changed, which costs one request to the store.
    """

    def __init__(self, array: zarr.Array, *, checks_marks: bool = False) -> None:
        self._place = array.store_path
        self._marks = marks_of(self._place) if checks_marks and not is_scratch(array) else []
        self.shape = array.shape
        self.dtype = native(array.dtype)
        self._indirect = IndirectArray(array)
        self._reader: DirectArray | IndirectArray = self._indirect
        self.direct = False
        self.compressed = True  # reading costs more than a copy from the page cache
        self.has_tiles = False  # a part of a chunk is read without the rest
        directory = directory_of(array)
        self._encoding = encoding = encoding_of(array) if directory else None
        if directory and encoding:
            key_of = array.metadata.encode_chunk_key
            self._reader = DirectArray(directory, key_of, self.shape, encoding, is_scratch(array))
            self.direct = True
            self.compressed = encoding.compressed
            self.has_tiles = encoding.has_tiles
        # Writes to a read-only array go through zarr, so that zarr decides whether to refuse.
        self._writer = self._indirect if array.read_only else self._reader

    def is_cheap_part(self, shape: Shape) -> bool:
        """Whether a box of this shape within a chunk takes about its share of the time to read."""
        return self._encoding is not None and self._encoding.is_cheap_part(shape)

    def read(self, region: Selection, allocate: Allocate = host_array) -> np.ndarray:
        """An array that nobody else holds, in native byte order. It may be strided."""
        shape = shape_of(region)
        if 0 in shape:
            return np.empty(shape, self.dtype)
        self._check_marks(region)
        if not self.direct:
            return self._read_through_zarr(region, allocate)
        try:
            return self._reader.read(region, allocate)
        except UnusualChunkError as unusual:
            try:
                return self._read_through_zarr(region, allocate)
            except (OSError, MemoryError):
                raise
            except Exception as error:  # each codec has errors of its own
                raise ValueError(str(unusual)) from error

    async def read_async(self, region: Selection, allocate: Allocate = host_array) -> np.ndarray:
        """`read`, for zarr's event loop."""
        if self.direct or 0 in shape_of(region):
            return await asyncio.to_thread(self.read, region, allocate)
        self._check_marks(region)
        if is_region(region):
            return await self._indirect.read_async(region, allocate)
        region, within = enclosing(region)
        return select(await self._indirect.read_async(region, host_array), within)

    def _check_marks(self, region: Selection) -> None:
        for mark in self._marks:
            if overlap(mark.bounds, [(part.start, part.stop) for part in enclosing(region)[0]]):
                raise mark.refusal(self._place)

    def _read_through_zarr(self, region: Selection, allocate: Allocate) -> np.ndarray:
        if is_region(region):
            return self._indirect.read(region, allocate)
        region, within = enclosing(region)
        return select(self._indirect.read(region, host_array), within)

    def write(self, region: Region, data: np.ndarray) -> None:
        """Replaces each stored chunk in one step. `data` is neither kept nor changed."""
        shape = shape_of(region)
        if data.shape != shape:
            raise ValueError(f"Can't write data of shape {data.shape} to a region of {shape}")
        if 0 in shape:
            return
        with suppress(UnusualChunkError):  # in a chunk of which a part is to be kept
            return self._writer.write(region, data)
        self._indirect.write(region, data)
