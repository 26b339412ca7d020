"""Reading the chunks of an HDF5 dataset by their offsets. Small ones are handled many at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchcubed.chunks.compressors import BYTE
from torchcubed.chunks.errors import UnusualChunkError
from torchcubed.chunks.files import Extent
from torchcubed.chunks.netcdf.filters import DEFLATE, SHUFFLE, Inflating, undone
from torchcubed.chunks.netcdf.strided import GAP, PIECE, Strided, dense_strides
from torchcubed.chunks.regions import Region, Shape, overlaps, shape_of, whole
from torchcubed.chunks.tiles import unshuffle_into
from torchcubed.devices.buffers import host_array

# A chunk over this size is not held whole for the sake of a read that is under half as large.
_LARGEST_HELD = 4 << 20


class Chunked:
    """`offsets` and `sizes` have an element for each chunk. Size 0 leaves one to the library."""

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype[Any],
        chunks: Shape,
        filters: tuple[int, ...],
        offsets: np.ndarray,
        sizes: np.ndarray,
    ) -> None:
        self.shape, self.dtype, self._chunks = shape, dtype, chunks
        self._offsets, self._sizes = offsets, sizes
        self.index_bytes = offsets.nbytes + sizes.nbytes
        self._nbytes = math.prod(chunks) * dtype.itemsize
        # A shuffled chunk has a plane for each byte of an item. Those go straight to their places.
        self._is_in_planes = filters[:1] == (SHUFFLE,)
        self._filters = filters[self._is_in_planes :]

    def read_into(self, file: Extent, region: Region, out: np.ndarray) -> None:
        """Fills `out` in the stored byte order."""
        pairs = list(zip(region, self._chunks, strict=True))
        touched = tuple(slice(part.start // n, -(-part.stop // n)) for part, n in pairs)
        offsets, sizes = self._offsets[touched], self._sizes[touched]
        if not sizes.all():
            raise UnusualChunkError("a chunk was never written, or has skipped a filter")
        inner = tuple(slice(p.start % n, p.start % n + p.stop - p.start) for p, n in pairs)
        is_huge = self._nbytes > max(_LARGEST_HELD, 2 * out.nbytes)
        is_streamed = is_huge and self._filters == (DEFLATE,)
        counts = _leading(sizes.shape, 1 if is_streamed else PIECE // self._nbytes)
        batch = tuple(count * n for count, n in zip(counts, self._chunks, strict=True))
        for part in overlaps(inner, batch, tuple(each.stop for each in inner)):
            chosen = tuple(
                slice(at * n, (at + 1) * n) for at, n in zip(part.coords, counts, strict=True)
            )
            read = self._stream if is_streamed else self._read_batch
            read(file, offsets[chosen], sizes[chosen], part.in_chunk, out[part.in_region])

    def _read_batch(
        self, file: Extent, offsets: np.ndarray, sizes: np.ndarray, part: Region, out: np.ndarray
    ) -> None:
        """Fills `out` with `part` of the block that these neighbouring chunks make."""
        chunks, counts, itemsize = self._chunks, sizes.shape, self.dtype.itemsize
        is_plain = not (self._filters or self._is_in_planes)
        if is_plain and sizes.size == 1 and sizes.item() == self._nbytes:
            stored = Strided(chunks, self.dtype, offsets.item(), dense_strides(chunks, itemsize))
            stored.read_into(file, part, out)
            return
        decoded = [
            undone(each, self._filters, self._nbytes, itemsize)
            for each in _load(file, offsets.ravel().tolist(), sizes.ravel().tolist())
        ]
        block = tuple(count * length for count, length in zip(counts, chunks, strict=True))
        is_end_to_end = sizes.size == counts[0] and out.shape == block and out.flags.c_contiguous
        if self._is_in_planes and is_end_to_end:
            unshuffle_into(decoded, itemsize, out.reshape(-1).view(BYTE))
            return
        data, targets = decoded[0] if sizes.size == 1 else b"".join(decoded), self._planes(out)
        planes = np.frombuffer(data, targets[0].dtype).reshape(*counts, len(targets), *chunks)
        ndim = len(chunks)
        interleaved = [axis for each in range(ndim) for axis in (each, ndim + 1 + each)]
        for target, plane in zip(targets, planes.transpose(ndim, *interleaved), strict=True):
            target[...] = plane.reshape(block)[part]

    def _stream(
        self, file: Extent, offsets: np.ndarray, sizes: np.ndarray, part: Region, out: np.ndarray
    ) -> None:
        """`_read_batch` for one large chunk."""
        stream, chunks = Inflating(file.part(offsets.item(), sizes.item())), self._chunks
        for target in self._planes(out):
            piece = _leading(chunks, PIECE // target.itemsize)
            wanted = {each.coords: each for each in overlaps(part, piece, chunks)}
            for each in overlaps(whole(chunks), piece, chunks):
                shape = shape_of(each.in_chunk)
                data = stream.read(math.prod(shape) * target.itemsize)
                if place := wanted.get(each.coords):
                    values = np.frombuffer(data, target.dtype).reshape(shape)
                    target[place.in_region] = values[place.in_chunk]
        stream.finish()

    def _planes(self, out: np.ndarray) -> list[np.ndarray]:
        if not self._is_in_planes:
            return [out]
        as_bytes = out[..., None].view(BYTE)
        return [as_bytes[..., position] for position in range(out.itemsize)]


def _leading(shape: Sequence[int], most: int) -> Shape:
    """The largest block of at most so many elements that is consecutive in C order."""
    lengths = []
    for length in reversed(shape):
        lengths.append(max(1, min(length, most)))
        most //= length
    return tuple(reversed(lengths))


def _load(file: Extent, offsets: list[int], sizes: list[int]) -> list[memoryview]:
    """The stored bytes of some chunks, with one call if they lie close together."""
    start, stop = min(offsets), max(map(int.__add__, offsets, sizes))
    if stop - start > 2 * sum(sizes) + GAP:
        return [_load(file, [at], [size])[0] for at, size in zip(offsets, sizes, strict=True)]
    source = file.part(start, stop - start)
    # Few sizes, however well the chunks compressed, let the pool reuse its buffers.
    data = host_array((1 << (source.size - 1).bit_length(),), BYTE)[: source.size]
    source.read_into(data)
    view = data.data
    return [view[at - start : at - start + size] for at, size in zip(offsets, sizes, strict=True)]
