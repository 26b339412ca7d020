"""An array that lies in a file as it would in memory: netCDF-3's, or HDF5's without filters."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchcubed.chunks.compressors import BYTE
from torchcubed.chunks.files import Extent
from torchcubed.chunks.regions import Region, Shape
from torchcubed.devices.buffers import host_array

# Bytes are handled in pieces that stay in the cache.
PIECE = 512 << 10
# Reading this many unwanted bytes takes about as long as another call does.
GAP = 32 << 10


class Strided(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    offset: int
    strides: Shape

    @property
    def index_bytes(self) -> int:
        return 0

    def read_into(self, file: Extent, region: Region, out: np.ndarray) -> None:
        """Fills `out` in the stored byte order."""
        skipped = sum(part.start * step for part, step in zip(region, self.strides, strict=True))
        _read(file, self.offset + skipped, self.strides, out)


def dense_strides(shape: Sequence[int], itemsize: int) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def _read(file: Extent, offset: int, strides: Shape, out: np.ndarray) -> None:
    reaches = [(length - 1) * step for length, step in zip(out.shape, strides, strict=True)]
    span = sum(reaches) + out.itemsize
    if span == out.nbytes and out.flags.c_contiguous:
        file.part(offset, span).read_into(out.reshape(-1).view(BYTE))
        return
    axis = next(axis for axis, reach in enumerate(reaches) if reach)
    is_sparse = strides[axis] - (span - reaches[axis]) > GAP
    if span <= PIECE and not is_sparse:
        piece = host_array((PIECE,), BYTE)[:span]
        file.part(offset, span).read_into(piece)
        out[...] = np.ndarray(out.shape, out.dtype, piece.data, 0, strides)
        return
    rows = 1 if is_sparse else max(1, PIECE // strides[axis])
    for start in range(0, out.shape[axis], rows):
        key = (*[slice(None)] * axis, slice(start, start + rows))
        _read(file, offset + start * strides[axis], strides, out[key])
