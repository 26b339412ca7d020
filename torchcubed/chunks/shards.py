"""A shard: many chunks in one file, with an index of where each lies."""

import numpy as np

from torchcubed.chunks.encoding import Allocate, ChunkEncoding
from torchcubed.chunks.errors import UnusualChunkError
from torchcubed.chunks.files import Draft, Extent
from torchcubed.chunks.regions import Region, Selection, Shape, overlaps, select, shape_of, whole
from torchcubed.devices.buffers import host_array

ABSENT = 2**64 - 1


class ShardEncoding:
    """Has the methods of `ChunkEncoding`, and handles one inner chunk at a time."""

    def __init__(
        self, shape: Shape, inner: ChunkEncoding, index: ChunkEncoding, index_first: bool
    ) -> None:
        self.shape = shape
        self.compressed = inner.compressed
        self.has_tiles = inner.has_tiles
        self.fill = inner.fill
        self._inner = inner
        self._index = index
        self._index_first = index_first

    def is_cheap_part(self, shape: Shape) -> bool:
        return self._inner.is_cheap_part(shape)

    def read(self, source: Extent, part: Selection, allocate: Allocate) -> np.ndarray:
        out = allocate(shape_of(part), self._inner.dtype)
        self.read_into(source, part, out)
        return out

    def read_into(self, source: Extent, part: Selection, out: np.ndarray) -> None:
        index = self._read_index(source)
        for overlap in overlaps(part, self._inner.shape, self.shape):
            target = select(out, overlap.in_region)
            chunk = _locate(source, index[overlap.coords])
            if chunk is None:
                target[...] = self.fill
            else:
                self._inner.read_into(chunk, overlap.in_chunk, target)

    def write(self, draft: Draft, old: Extent | None, part: Region, data: np.ndarray) -> None:
        old_index = None if old is None else self._read_index(old)
        changes = {each.coords: each for each in overlaps(part, self._inner.shape, self.shape)}
        index = np.full(self._index.shape, ABSENT, np.uint64)
        if self._index_first:
            draft.size = self._index.uncompressed_size
        for coords in np.ndindex(index.shape[:-1]):
            chunk = None if old is None or old_index is None else _locate(old, old_index[coords])
            start = draft.size
            if change := changes.get(coords):
                self._inner.write(draft, chunk, change.in_chunk, select(data, change.in_region))
            elif chunk is not None:
                draft.append(self._inner.load(chunk))
            if draft.size > start:
                index[coords] = start, draft.size - start
        if (index != ABSENT).any():
            encoded = b"".join(map(bytes, self._index.encode(index)))
            draft.put(0 if self._index_first else draft.size, encoded)

    def _read_index(self, shard: Extent) -> np.ndarray:
        size = self._index.uncompressed_size
        if shard.size < size:
            raise ValueError(f"its {shard.size} bytes are too few for the index of a shard")
        source = shard.part(0 if self._index_first else shard.size - size, size)
        return self._index.read(source, whole(self._index.shape), host_array)


def _locate(shard: Extent, entry: np.ndarray) -> Extent | None:
    start, size = entry.tolist()
    if start == size == ABSENT:
        return None
    if ABSENT in (start, size) or not size:
        raise UnusualChunkError(f"its index lists a chunk of {size} bytes at offset {start}")
    return shard.part(start, size)
