"""Reading and writing the chunk files of a local array, without zarr's event loop and copies."""

from collections.abc import Callable

import numpy as np

from torchcubed.chunks.encoding import Allocate, ChunkEncoding
from torchcubed.chunks.errors import explain, lost_chunk
from torchcubed.chunks.files import Draft, Opened
from torchcubed.chunks.locks import exclusive
from torchcubed.chunks.regions import (
    Overlap,
    Region,
    Selection,
    Shape,
    chunk_at,
    overlaps,
    select,
    shape_of,
    whole,
)
from torchcubed.chunks.shards import ShardEncoding


class DirectArray:
    def __init__(
        self,
        directory: str,
        key_of: Callable[[tuple[int, ...]], str],
        shape: Shape,
        encoding: ChunkEncoding | ShardEncoding,
        is_scratch: bool,
    ) -> None:
        self._is_scratch = is_scratch
        self._directory = directory
        self._key_of = key_of
        self._shape = shape
        self._encoding = encoding
        self._whole = whole(encoding.shape)

    def read(self, region: Selection, allocate: Allocate) -> np.ndarray:
        encoding = self._encoding
        parts = self._overlaps(region)
        out = None
        for part in parts:
            path = self._directory + self._key_of(part.coords)
            try:
                with Opened(path) as source:
                    if source is None and self._is_scratch:
                        raise lost_chunk()
                    if source is not None and len(parts) == 1:
                        return encoding.read(source, part.in_chunk, allocate)
                    if out is None:
                        out = allocate(shape_of(region), encoding.fill.dtype)
                    if source is None:
                        out[part.in_region] = encoding.fill
                    else:
                        encoding.read_into(source, part.in_chunk, out[part.in_region])
            except OSError as error:
                explain(error, f"Can't read the chunk {path}")
                raise
            except ValueError as error:
                explain(error, f"The chunk {path} is damaged; restore it or write it again")
                raise
        assert out is not None
        return out

    def write(self, region: Region, data: np.ndarray) -> None:
        for part in self._overlaps(region):
            path = self._directory + self._key_of(part.coords)
            try:
                self._write_chunk(path, part, select(data, part.in_region))
            except (OSError, ValueError) as error:
                explain(error, f"Can't write the chunk {path}")
                raise

    def _overlaps(self, region: Selection) -> list[Overlap]:
        coords = chunk_at(region, self._encoding.shape)
        if coords is None:
            return list(overlaps(region, self._encoding.shape, self._shape))
        return [Overlap(coords, self._whole, self._whole, True)]

    def _write_chunk(self, path: str, part: Overlap, data: np.ndarray) -> None:
        if part.complete:
            with Draft(path, is_scratch=self._is_scratch) as draft:
                self._encoding.write(draft, None, part.in_chunk, data)
        else:
            with exclusive([path], are_files=True), Opened(path) as old, Draft(path) as draft:
                self._encoding.write(draft, old, part.in_chunk, data)
