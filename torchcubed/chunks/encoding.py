"""One chunk's values to bytes and back."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import google_crc32c
import numpy as np

from torchcubed.chunks.compressors import BYTE, Blosc, Compressor, check_size
from torchcubed.chunks.files import Bytes, Draft, Extent
from torchcubed.chunks.regions import Region, Selection, Shape, is_region, select, shape_of, whole
from torchcubed.chunks.tiles import (
    LARGEST_BLOCK,
    SHORTEST_READ,
    USUAL_BLOCK,
    RawTiles,
    Tiles,
    blosc_tiles,
    copy_part,
)
from torchcubed.devices.buffers import host_array

Allocate = Callable[[Shape, np.dtype[Any]], np.ndarray]

_CHECKSUM_SIZE = 4
# Room for headers and padding. A larger file is refused unread, since it could exhaust memory.
_LARGEST_OVERHEAD = 64 << 20
# A larger share of a chunk is given as a view, which keeps the whole chunk in memory.
_MOST_COPIED = 3 / 4


class ChunkEncoding:
    """Axes in some order, in some byte order, then perhaps a compressor, then perhaps CRC-32C."""

    def __init__(
        self,
        shape: Shape,
        stored_dtype: np.dtype[Any],
        axes: tuple[int, ...],
        compressor: Compressor | None,
        checksum: bool,
        fill_value: Any,
        keep_empty: bool,
    ) -> None:
        self.shape = shape
        self.dtype = stored_dtype.newbyteorder("=")
        self.compressed = compressor is not None
        self.fill = np.array(fill_value, self.dtype)
        self.nbytes = math.prod(shape) * stored_dtype.itemsize
        # Whether a part can be read without the rest. A checksum is of all the bytes.
        has_blocks = isinstance(compressor, Blosc) and compressor.block_bytes <= LARGEST_BLOCK
        self.has_tiles = (has_blocks or not compressor) and not checksum
        self.has_tiles &= self.nbytes > SHORTEST_READ
        self._stored_dtype = stored_dtype
        self._stored_shape = tuple(shape[axis] for axis in axes)
        self._axes = axes
        self._inverse_axes = tuple(axes.index(axis) for axis in range(len(axes)))
        self._compressor = compressor
        self._checksum = checksum
        self._keep_empty = keep_empty
        self._whole = whole(shape)

    @property
    def uncompressed_size(self) -> int:
        return self.nbytes + _CHECKSUM_SIZE * self._checksum

    def is_cheap_part(self, shape: Shape) -> bool:
        """Whether a box of this shape lies in stretches that are about a tile long, or longer."""
        stretch = self.dtype.itemsize
        for axis in reversed(self._axes):
            stretch *= shape[axis]
            if shape[axis] < self.shape[axis]:
                break
        return self.has_tiles and stretch >= (USUAL_BLOCK if self.compressed else SHORTEST_READ)

    def read(self, source: Extent, part: Selection, allocate: Allocate) -> np.ndarray:
        shape = shape_of(part)
        if shape == self.shape:
            return self._decode(source, allocate(self._stored_shape, self.dtype))
        if is_region(part) and math.prod(shape) * self.dtype.itemsize > _MOST_COPIED * self.nbytes:
            return self._decode(source, allocate(self._stored_shape, self.dtype))[part]
        out = allocate(shape, self.dtype)
        self.read_into(source, part, out)
        return out

    def read_into(self, source: Extent, part: Selection, out: np.ndarray) -> None:
        stored = out.transpose(self._axes)
        if out.shape == self.shape and stored.flags.c_contiguous:
            self._decode(source, stored)
        elif tiles := self._tiles(source):
            stored_part = tuple([part[axis] for axis in self._axes])
            copy_part(tiles, self._stored_shape, self._stored_dtype, stored_part, stored)
        else:
            decoded = self._decode(source, host_array(self._stored_shape, self.dtype))
            out[...] = select(decoded, part)

    def _tiles(self, source: Extent) -> Tiles | None:
        if not self.has_tiles:
            return None
        if self.compressed:
            return blosc_tiles(source, self.nbytes)
        check_size(source.size, self.nbytes)
        return RawTiles(source)

    def write(self, draft: Draft, old: Extent | None, part: Region, data: np.ndarray) -> None:
        """Appends the chunk that has `data` at `part`, and elsewhere `old` or the fill value."""
        if part != self._whole:
            chunk = host_array(self._stored_shape, self.dtype)
            if old is None:
                chunk[...] = self.fill
            else:
                self._decode(old, chunk)
            chunk = chunk.transpose(self._inverse_axes)
            chunk[part] = data
            data = chunk
        if self._keep_empty or not self._is_empty(data):
            for piece in self.encode(data):
                draft.append(piece)

    def encode(self, chunk: np.ndarray) -> Iterator[Bytes]:
        stored = chunk.transpose(self._axes)
        if stored.dtype != self._stored_dtype or not stored.flags.c_contiguous:
            copy = host_array(stored.shape, self._stored_dtype)
            copy[...] = stored
            stored = copy
        data = _bytes_of(stored)
        checksum = 0
        for piece in self._compressor.encode(data) if self._compressor else (data,):
            if self._checksum:
                checksum = google_crc32c.extend(checksum, piece)
            yield piece
        if self._checksum:
            yield checksum.to_bytes(_CHECKSUM_SIZE, "little")

    def load(self, source: Extent) -> np.ndarray:
        """The encoded bytes, unless there are more than any writer would have written."""
        if source.size > self.nbytes + self.nbytes // 4 + _LARGEST_OVERHEAD:
            raise ValueError(f"{source.size} bytes are too many for a chunk of {self.nbytes}")
        # One size for all chunks, however well they compressed, lets the pool reuse the buffer.
        encoded = host_array((max(source.size, self.nbytes),), BYTE)[: source.size]
        source.read_into(encoded)
        return encoded

    def _decode(self, source: Extent, stored: np.ndarray) -> np.ndarray:
        """Fills an array whose axes are in the stored order. Returns it in the array's order."""
        data = _bytes_of(stored)
        body = source.part(0, max(source.size - _CHECKSUM_SIZE, 0)) if self._checksum else source
        if self._compressor is None:
            check_size(body.size, data.size)
            body.read_into(data)
            encoded = data
        else:
            encoded = self.load(body)
        if self._checksum:
            expected = np.empty(_CHECKSUM_SIZE, BYTE)
            source.part(body.size, _CHECKSUM_SIZE).read_into(expected)
            if google_crc32c.value(encoded) != int.from_bytes(expected.tobytes(), "little"):
                raise ValueError("its checksum doesn't match")
        if self._compressor is not None:
            self._compressor.decode(encoded, data)
        if not self._stored_dtype.isnative:
            stored.byteswap(inplace=True)
        return stored.transpose(self._inverse_axes)

    def _is_empty(self, chunk: np.ndarray) -> bool:
        # The first value nearly always settles it.
        return _only(chunk.flat[:1], self.fill) and _only(chunk, self.fill)


def _bytes_of(contiguous: np.ndarray) -> np.ndarray:
    return contiguous.reshape(-1).view(BYTE)


def _only(values: np.ndarray, fill: np.ndarray) -> bool:
    """Whether every value is `fill`. All NaNs are alike, but the two zeros are not."""
    if fill.dtype.kind == "c":
        return _only(values.real, fill.real) and _only(values.imag, fill.imag)
    if fill != fill:
        return bool(np.isnan(values).all())
    bits = f"u{fill.itemsize}"
    return bool((values.astype(fill.dtype, copy=False).view(bits) == fill.view(bits)).all())
