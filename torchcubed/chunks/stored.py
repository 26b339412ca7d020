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
from torchcubed.chunks.regions import Region, shape_of
from torchcubed.devices.buffers import host_array
from torchcubed.devices.dtypes import native


class StoredArray:
    """Looks at the metadata once, so make one for each computation. Threads may share it.

    A region has a slice for each axis, with a start and a stop within the array and no step.
    """

    def __init__(self, array: zarr.Array) -> None:
        self.shape = array.shape
        self.dtype = native(array.dtype)
        self._indirect = IndirectArray(array)
        self._reader: DirectArray | IndirectArray = self._indirect
        self.direct = False
        self.compressed = True  # reading costs more than a copy from the page cache
        if (directory := directory_of(array)) and (encoding := encoding_of(array)):
            key_of = array.metadata.encode_chunk_key
            self._reader = DirectArray(directory, key_of, self.shape, encoding, is_scratch(array))
            self.direct = True
            self.compressed = encoding.compressed
        # Writes to a read-only array go through zarr, so that zarr decides whether to refuse.
        self._writer = self._indirect if array.read_only else self._reader

    def read(self, region: Region, allocate: Allocate = host_array) -> np.ndarray:
        """An array that nobody else holds, in native byte order. It may be strided."""
        shape = shape_of(region)
        if 0 in shape:
            return np.empty(shape, self.dtype)
        try:
            return self._reader.read(region, allocate)
        except UnusualChunkError as unusual:
            try:
                return self._indirect.read(region, allocate)
            except (OSError, MemoryError):
                raise
            except Exception as error:  # each codec has errors of its own
                raise ValueError(str(unusual)) from error

    async def read_async(self, region: Region, allocate: Allocate = host_array) -> np.ndarray:
        """`read`, for zarr's event loop."""
        if self.direct or 0 in shape_of(region):
            return await asyncio.to_thread(self.read, region, allocate)
        return await self._indirect.read_async(region, allocate)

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
