"""Reading a part of a chunk from only the tiles that hold it.

A tile is a stretch of a chunk's bytes that can be had without the rest: a Blosc block, or some rows
of an uncompressed chunk. One level of a chunk of (37, 721, 1440) is in 9 of its 294 blocks, so only
those are read from the file and decoded. Damage in the other tiles goes unseen, and does no harm.
"""

import itertools
import math
import operator
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numcodecs
import numpy as np

from torchcubed.chunks.compressors import BYTE, decode_with
from torchcubed.chunks.files import Extent
from torchcubed.chunks.regions import Selection, Shape, select, shape_of
from torchcubed.devices.buffers import host_array

# Rows are decoded in slabs of this size, which are still in the cache when their part is copied.
SLAB_BYTES = 1 << 20
# Reading fewer bytes than this from a file takes about as long.
SHORTEST_READ = 64 << 10
# Blosc chooses blocks of 128 kB to 1 MB, unless it is given a size.
USUAL_BLOCK, LARGEST_BLOCK = 256 << 10, 1 << 20
# What reading by tiles holds: a slab and a block, each encoded and decoded.
WORKING_BYTES = 2 * (SLAB_BYTES + LARGEST_BLOCK)

# Versions, flags, item size, and the sizes of the decoded bytes, a block and the encoded bytes.
_HEADER = struct.Struct("<HBBIII")
_OFFSET_BYTES = 4
_USUAL_FRONT = 512  # the header, and the offsets of over a hundred blocks
_VERSIONS = 0x0102
_IS_SHUFFLED, _IS_UNCOMPRESSED, _IS_UNSPLIT = 0x01, 0x02, 0x10
_SMALLEST_BLOCK = 128
_BLOSC = numcodecs.Blosc()


class Tiles(Protocol):
    tile_bytes: int

    def read_into(self, start: int, out: np.ndarray) -> None:
        """Fill `out` with the decoded bytes from `start` on."""


class RawTiles:
    def __init__(self, source: Extent) -> None:
        self.tile_bytes = SHORTEST_READ
        self._source = source

    def read_into(self, start: int, out: np.ndarray) -> None:
        self._source.part(start, out.size).read_into(out)


class BloscTiles:
    """Gives Blosc a run of blocks under a header of their own, as if they were a whole chunk."""

    def __init__(self, source: Extent, header: tuple[int, ...], starts: tuple[int, ...]) -> None:
        self._source, self._header, self._starts = source, header, starts
        self._nbytes, self.tile_bytes = header[3:5]
        # Threads that compress side by side leave their blocks in any order.
        self._bounds = [*sorted(starts), source.size]
        self._latest: tuple[int, np.ndarray] | None = None  # the next rows may be in it too

    def read_into(self, start: int, out: np.ndarray) -> None:
        size = self.tile_bytes
        while out.size:
            block, offset = divmod(start, size)
            if not offset and out.size >= size:
                count = out.size // size * size
                self._decode(block, out[:count])
            else:
                decoded = self._block(block)[offset : offset + out.size]
                count = decoded.size
                out[:count] = decoded
            start, out = start + count, out[count:]

    def _block(self, block: int) -> np.ndarray:
        if self._latest is None or self._latest[0] != block:
            self._latest = None
            size = min(self.tile_bytes, self._nbytes - block * self.tile_bytes)
            decoded = host_array((self.tile_bytes,), BYTE)[:size]
            self._decode(block, decoded)
            self._latest = block, decoded
        return self._latest[1]

    def _decode(self, first: int, out: np.ndarray) -> None:
        """`out` takes whole blocks, or just the last, which may be short."""
        starts = self._starts[first : first + max(1, out.size // self.tile_bytes)]
        low, high = min(starts), self._bounds[bisect_right(self._bounds, max(starts))]
        front = _HEADER.size + _OFFSET_BYTES * len(starts)
        size = front + high - low
        # One size for all runs, however well they compressed, lets the pool reuse the buffer.
        frame = host_array((max(size, out.size + out.size // 16),), BYTE)[:size]
        versions, flags, itemsize, *_ = self._header
        if out.size < self.tile_bytes:  # Blosc never splits a short block by byte
            flags |= _IS_UNSPLIT
        block_bytes = min(self.tile_bytes, out.size)
        header = versions, flags, itemsize, out.size, block_bytes, size
        places = [start + front - low for start in starts]
        struct.pack_into(f"{_HEADER.format}{len(places)}I", frame.data, 0, *header, *places)
        self._source.part(low, high - low).read_into(frame[front:])
        decode_with(_BLOSC, frame, out)


def blosc_tiles(source: Extent, nbytes: int) -> Tiles | None:
    """None for a single block, or if any size is unexpected: decoding it all will then decide."""
    if source.size < _HEADER.size:
        return None
    first_bytes = source.first_bytes(_USUAL_FRONT)
    header = _HEADER.unpack_from(first_bytes)
    _, flags, _, decoded_size, block_bytes, encoded_size = header
    if (decoded_size, encoded_size) != (nbytes, source.size):
        return None
    if flags & _IS_UNCOMPRESSED:
        is_sound = encoded_size == _HEADER.size + nbytes
        return RawTiles(source.part(_HEADER.size, nbytes)) if is_sound else None
    if not _SMALLEST_BLOCK <= block_bytes < nbytes:
        return None
    count = math.ceil(nbytes / block_bytes)
    front = _HEADER.size + _OFFSET_BYTES * count
    if front >= source.size:
        return None
    if front > len(first_bytes):
        first_bytes = source.first_bytes(front)
    starts = struct.unpack_from(f"<{count}I", first_bytes, _HEADER.size)
    is_sound = min(starts) == front and max(starts) < source.size and len(set(starts)) == count
    return BloscTiles(source, header, starts) if is_sound else None


def unshuffle_into(chunks: Sequence[Any], itemsize: int, out: np.ndarray) -> None:
    """Undo HDF5's shuffle of some equal chunks, and lay them end to end in the bytes of `out`.

    Blosc's shuffle is the same, and it undoes that with vector instructions. So it is given the
    chunks as blocks that did not compress. Only a lone chunk may be larger than a slab.
    """
    length, step = len(chunks[0]) // itemsize, SLAB_BYTES // itemsize
    views = [memoryview(chunk) for chunk in chunks]
    for start in range(0, length, step):
        stop = min(start + step, length)
        block_bytes, pieces = (stop - start) * itemsize, list[Any]()
        for chunk in views:
            pieces.append(block_bytes.to_bytes(_OFFSET_BYTES, "little"))
            pieces += [chunk[at + start : at + stop] for at in range(0, len(chunk), length)]
        front, stride = _HEADER.size + _OFFSET_BYTES * len(chunks), _OFFSET_BYTES + block_bytes
        nbytes, size = block_bytes * len(chunks), front + stride * len(chunks)
        header = _VERSIONS, _IS_SHUFFLED | _IS_UNSPLIT, itemsize, nbytes, block_bytes, size
        places = range(front, size, stride)
        pieces.insert(0, struct.pack(f"{_HEADER.format}{len(places)}I", *header, *places))
        _BLOSC.decode(b"".join(pieces), out[start * itemsize :][:nbytes])


def copy_part(
    tiles: Tiles, shape: Shape, dtype: np.dtype[Any], part: Selection, out: np.ndarray
) -> None:
    """Fill `out` with a part of the array whose bytes, in C order, the tiles hold."""
    strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    # Rows are read whole along the first axis on which a narrower one would skip no tile.
    for axis, row_bytes in enumerate(strides):
        has_whole_rows = shape_of(part[axis + 1 :]) == shape[axis + 1 :]
        if row_bytes <= (SLAB_BYTES if has_whole_rows else tiles.tile_bytes):
            break
    runs = list(_runs(part[axis], max(1, SLAB_BYTES // row_bytes), tiles.tile_bytes // row_bytes))
    # A run is read from the first wanted byte of its first row to the last one of its last row.
    before = after = 0
    for each, length, stride in list(zip(part, shape, strides, strict=True))[axis + 1 :]:
        first, last = (each.start, each.stop - 1) if type(each) is slice else each[[0, -1]].tolist()
        before, after = before + first * stride, after + (length - 1 - last) * stride
    slab = None
    outer = [
        range(each.start, each.stop) if type(each) is slice else each.tolist()
        for each in part[:axis]
    ]
    in_out: Iterator[Any] = itertools.product(*map(range, out.shape[:axis]))
    for place, index in zip(in_out, itertools.product(*outer), strict=True):
        offset = sum(map(operator.mul, index, strides))
        for rows, chosen, places in runs:
            target = decoded = out[(*place, places)]
            is_whole = target.shape == (rows.stop - rows.start, *shape[axis + 1 :])
            if not (is_whole and target.flags.c_contiguous and dtype == out.dtype):
                if slab is None:
                    longest = max(each.stop - each.start for each, _, _ in runs)
                    slab = host_array((longest, *shape[axis + 1 :]), dtype)
                decoded = slab[: rows.stop - rows.start]
            data = decoded.reshape(-1).view(BYTE)[before : decoded.nbytes - after]
            tiles.read_into(offset + rows.start * row_bytes + before, data)
            if decoded is not target:
                target[...] = select(decoded, (chosen, *part[axis + 1 :]))


def _runs(rows: Any, longest: int, widest_gap: int) -> Iterator[tuple[slice, Any, slice]]:
    """Rows to read together, which of those are wanted, and their places among all the wanted."""
    if type(rows) is slice:
        for start in range(rows.start, rows.stop, longest):
            stop = min(start + longest, rows.stop)
            yield slice(start, stop), slice(None), slice(start - rows.start, stop - rows.start)
        return
    start, stop = int(rows[0]), int(rows[-1]) + 1
    if stop - start <= min(longest, widest_gap + 2):  # too close together to have a break
        yield slice(start, stop), rows - start, slice(0, len(rows))
        return
    is_break = (np.diff(rows) > widest_gap + 1) | (np.diff((rows - rows[0]) // longest) > 0)
    for first, end in itertools.pairwise([0, *(np.flatnonzero(is_break) + 1).tolist(), len(rows)]):
        start = int(rows[first])
        yield slice(start, int(rows[end - 1]) + 1), rows[first:end] - start, slice(first, end)
