"""Cutting a dataset into pieces: the samples that are read together, as they share chunks.

A sample has a row, and with patches a place in the row's grid. A piece is a box of those.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchcubed.compat.internals import memory_repr
from torchcubed.devices.buffers import host_array
from torchcubed.lazy.build import Lazy, Shape, chunk_bytes, chunk_shape, task_memory
from torchcubed.lazy.chunking import can_read_in, rechunked
from torchcubed.lazy.operands import shrunk
from torchcubed.lazy.pytorch.arguments import is_text
from torchcubed.lazy.pytorch.sources import Reader, settled, stored_form
from torchcubed.lazy.storing.persisting import persisted
from torchcubed.plan.grid import Grid, Region

# A window is the pieces that are in memory together, and among which samples are shuffled.
_PIECES_IN_A_WINDOW, _LEAST_WINDOW = 32, 64 << 20
# Reading a piece has a fixed cost, which is far higher if it takes a computation.
_LEAST_STORED, _LEAST_COMPUTED = 64 << 10, 8 << 20
# For a sample's place in the window's order, and for a string, whose length is not known.
_INDEX_BYTES, _TEXT_BYTES = 16, 1024


class Field:
    """One array of a dataset."""

    def __init__(self, x: Lazy, patch: Shape) -> None:
        """`patch` is empty for an array that is not cut, whose row goes with each patch."""
        self.x, self.patch = x, patch
        self.inner = x.shape[1 : x.ndim - len(patch)]
        self.shape = (*self.inner, *patch)  # of a sample
        self.dtype = np.dtype(object) if is_text(x) else x.dtype.newbyteorder("=")
        itemsize = max(x.dtype.itemsize, _TEXT_BYTES if is_text(x) else 0)
        self.sample_bytes = math.prod(self.shape) * itemsize

    def chunks_in_samples(self, axes: int) -> Shape:
        """The smallest box of samples that holds whole chunks."""
        rows, *rest = (max(n, 1) for n in chunk_shape(self.x))
        pairs = zip(rest[len(self.inner) :], self.patch, strict=True)
        return (rows, *(math.lcm(n, p) // p for n, p in pairs), *[1] * axes)[:axes]

    def region(self, box: Region) -> Region:
        cut = (slice(s.start * p, s.stop * p) for s, p in zip(box[1:], self.patch, strict=False))
        return (box[0], *(slice(0, n) for n in self.inner), *cut)

    def read(self, reader: Reader, box: Region, out: np.ndarray) -> None:
        """Fill `out` with the samples of a box, in C order."""
        if len(box) == 1:
            reader.read(self.region(box), out)
            return
        region, counts = self.region(box), [each.stop - each.start for each in box]
        block = self.empty(tuple(each.stop - each.start for each in region))
        reader.read(region, block)
        if self.patch:
            split = [n for pair in zip(counts[1:], self.patch, strict=True) for n in pair]
            places = range(1 + len(self.inner), 1 + len(self.inner) + len(split), 2)
            block = block.reshape(counts[0], *self.inner, *split)
            block = np.moveaxis(block, places, range(1, len(box)))
        else:
            block = block.reshape(counts[0], *[1] * len(counts[1:]), *self.inner)
        out.reshape(*counts, *self.shape)[...] = block

    def empty(self, shape: Shape) -> np.ndarray:
        return np.empty(shape, object) if self.dtype.hasobject else host_array(shape, self.dtype)


class Pieces:
    """The fields of a dataset, in chunks that suit its pieces, and the grid of those pieces."""

    def __init__(self, arrays: Sequence[Lazy], patch: Shape, *, shuffle: bool) -> None:
        space, is_cut = _space(arrays, patch)
        self.fields = [
            Field(x, patch if cut else ()) for x, cut in zip(settled(arrays), is_cut, strict=True)
        ]
        counts = (arrays[0].shape[0], *(n // p for n, p in zip(space, patch, strict=True)))
        self.total = math.prod(counts)
        each = sum(field.sample_bytes for field in self.fields) + _INDEX_BYTES
        # The other half of the memory is for decoding, computing, and the batches.
        self.memory = task_memory(arrays[0])
        room = self.memory // 2 // each
        if not room:
            raise ValueError(
                f"ArrayDataset needs {memory_repr(2 * each)} for samples of shape "
                f"{' and '.join(str(field.shape) for field in self.fields)}, which exceeds "
                f"allowed_mem ({memory_repr(self.memory)}): pass patch=, or allow more memory"
            )
        steps = self._steps(counts, each, room, shuffle)
        self.grid = Grid.of(steps, counts)
        self.longest = math.prod(steps)
        self.window = min(room, max(_PIECES_IN_A_WINDOW * self.longest, _LEAST_WINDOW // each))
        # Mixing comes first: the next window is read ahead only in memory that is to spare.
        self.reads_ahead = 2 * self.window <= room
        self.is_small = [self._suit(field, steps) for field in self.fields]

    def _steps(self, counts: Shape, each: int, room: int, shuffle: bool) -> Shape:
        field = max(self.fields, key=lambda field: field.x.nbytes)
        own = [
            max(1, min(pair))
            for pair in zip(field.chunks_in_samples(len(counts)), counts, strict=True)
        ]
        is_computed = any(stored_form(field.x) is None for field in self.fields)
        least = min((_LEAST_COMPUTED if is_computed else _LEAST_STORED) // each, room // 16)
        rows = (own[0], *counts[1:])
        if not shuffle and math.prod(rows) <= room // 2:
            own = [max(n, 1) for n in rows]  # so that patches come row by row
        for axis in reversed(range(len(own))):
            own[axis] = max(1, min(own[axis] * max(1, least // math.prod(own)), counts[axis]))
        return tuple(own) if math.prod(own) <= max(room // 2, 1) else shrunk(own, room // 16)

    def _suit(self, field: Field, steps: Shape) -> bool:
        """Whether the field is to be held whole. If not, no chunk is read by many pieces."""
        x = field.x
        box = field.region(tuple(slice(0, n) for n in steps))
        lengths = [each.stop for each in box]
        is_shared = not field.patch and math.prod(self.grid.counts[1:]) > 1
        if not x.size or isinstance(stored_form(x), np.ndarray):
            return False
        fits = can_read_in(x, [max(n, 1) for n in lengths])
        if (is_shared or not fits) and x.nbytes * len(self.fields) <= self.memory // 8:
            return True
        if not fits:
            (field.x,) = persisted([rechunked(x, lengths)])
        return False

    def reading_bytes(self) -> int:
        """What a thread holds while it reads a piece."""
        return max(3 * chunk_bytes(f.x) + self.longest * f.sample_bytes for f in self.fields)

    def sizes(self) -> np.ndarray:
        """How many samples each piece has, in C order."""
        sizes: Any = np.ones((), np.int64)
        for edges in self.grid.edges:
            sizes = np.multiply.outer(sizes, np.diff(edges))
        return sizes.ravel()

    def box(self, number: int) -> Region:
        return self.grid.region(tuple(map(int, np.unravel_index(number, self.grid.counts))))


def _space(arrays: Sequence[Lazy], patch: Shape) -> tuple[Shape, list[bool]]:
    """The lengths of the axes that patches cut, and which arrays have those axes."""
    if not patch:
        return (), [False] * len(arrays)
    is_cut = [x.ndim > len(patch) for x in arrays]
    spaces = {x.shape[-len(patch) :] for x, cut in zip(arrays, is_cut, strict=True) if cut}
    if len(spaces) != 1 or any(n < p for n, p in zip(min(spaces), patch, strict=True)):
        raise ValueError(
            f"patch={patch} cuts the last {len(patch)} axes of each row. They must be at least "
            "that long, and the same in all arrays that have them, but the shapes are "
            f"{', '.join(str(x.shape) for x in arrays)}"
        )
    return spaces.pop(), is_cut
