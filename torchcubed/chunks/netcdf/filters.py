"""Undoing the filters that netCDF-4 files commonly have: shuffle, deflate and Fletcher-32."""

import zlib
from typing import Any

import deflate
import numcodecs
import numpy as np

from torchcubed.chunks.compressors import BYTE, check_size
from torchcubed.chunks.errors import UnusualChunkError
from torchcubed.chunks.files import Extent
from torchcubed.chunks.netcdf.strided import PIECE

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3  # HDF5's numbers for them
_CHECKSUM_SIZE = 4


def undone(data: Any, filters: tuple[int, ...], nbytes: int, itemsize: int) -> Any:
    """The `nbytes` that became `data` by going through `filters`, none of which is there twice."""
    for position in reversed(range(len(filters))):
        size = nbytes + _CHECKSUM_SIZE * (FLETCHER32 in filters[:position])
        if filters[position] == DEFLATE:
            try:
                data = deflate.zlib_decompress(data, size)
            except (deflate.DeflateError, ValueError) as error:
                raise UnusualChunkError(str(error)) from error
            check_size(len(data), size)  # HDF5 would make up the rest from stale memory
        elif filters[position] == SHUFFLE:
            data = _unshuffled(np.frombuffer(data, BYTE), itemsize)
        else:
            data = _checked(data)
    if len(data) != nbytes:
        raise UnusualChunkError(f"a chunk holds {len(data)} bytes where {nbytes} are expected")
    return data


def _unshuffled(data: np.ndarray, itemsize: int) -> np.ndarray:
    """Bytes that make no whole item, as a checksum after doubles, were left in place."""
    out, whole = np.empty_like(data), data.size - data.size % itemsize
    for position, plane in enumerate(data[:whole].reshape(itemsize, -1)):
        out[position:whole:itemsize] = plane
    out[whole:] = data[whole:]
    return out


def _checked(data: Any) -> Any:
    if len(data) <= _CHECKSUM_SIZE:
        raise UnusualChunkError("a chunk is no longer than its checksum")
    try:
        return numcodecs.Fletcher32().decode(data)
    except RuntimeError as error:  # HDF5 also accepts the byte order of its oldest versions
        raise UnusualChunkError(str(error)) from error


class Inflating:
    """Inflates a chunk bit by bit. That takes twice as long, but never holds all of it."""

    def __init__(self, source: Extent) -> None:
        self._source, self._done = source, 0
        self._stream = zlib.decompressobj()

    def read(self, size: int) -> bytes:
        data = self._up_to(size)
        if len(data) < size:
            raise ValueError("a chunk holds fewer bytes than its shape needs")
        return data

    def finish(self) -> None:
        """Reaches the stream's checksum."""
        if self._up_to(1):
            raise UnusualChunkError("a chunk holds more bytes than its shape needs")

    def _up_to(self, size: int) -> bytes:
        pieces = []
        while size and not self._stream.eof:
            encoded = self._stream.unconsumed_tail or self._next_encoded()
            try:
                pieces.append(self._stream.decompress(encoded, size))
            except zlib.error as error:
                raise UnusualChunkError(str(error)) from error
            if not (encoded or pieces[-1] or self._stream.eof):
                raise UnusualChunkError("a chunk ends in the middle of its compressed stream")
            size -= len(pieces[-1])
        return b"".join(pieces)

    def _next_encoded(self) -> memoryview:
        encoded = np.empty(min(PIECE, self._source.size - self._done), BYTE)
        self._source.part(self._done, encoded.size).read_into(encoded)
        self._done += encoded.size
        return encoded.data
