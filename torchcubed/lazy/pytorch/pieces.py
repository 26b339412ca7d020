"""Cutting a dataset into pieces: the samples that are read together, as they share chunks.

A sample's origin is its first row and, with patches, its corner. A piece is a box of origins. It is
read with a halo, since its last windows and crops reach beyond the box: with windows of 6, the 40
samples that start at rows 0 to 39 are cut from rows 0 to 44.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from torchcubed.chunks.regions import Region, Selection, simplest, whole
from torchcubed.compat.internals import memory_repr
from torchcubed.devices.buffers import host_array
from torchcubed.lazy.build import Lazy, Shape, chunk_bytes, chunk_shape, task_memory
from torchcubed.lazy.chunking import can_read_in, rechunked
from torchcubed.lazy.operands import as_lazy
from torchcubed.lazy.pytorch.arguments import is_text
from torchcubed.lazy.pytorch.samples import Starts
from torchcubed.lazy.pytorch.sources import Reader, Sources, stored_form
from torchcubed.lazy.storing.persisting import persisted

# A pool is the pieces that are in memory together, and among which samples are shuffled.
_PIECES_IN_A_POOL, _LEAST_POOL = 32, 64 << 20
# Reading a piece has a fixed cost, which is higher if it takes a computation.
_LEAST_STORED, _LEAST_COMPUTED = 64 << 10, 1 << 20
# A piece is up to so many times as long as its halo, if there is room for so many such pieces.
# Longer pieces read less twice, and more pieces mix better.
_HALOS_AND_PIECES = (8, 64), (4, 16), (2, 4), (1, 1)
# For each coordinate of a sample's origin, and for a string, whose length is not known.
_INDEX_BYTES, _TEXT_BYTES = 24, 1024

# Gives the random numbers of this epoch for a stretch of rows.
Draw = Callable[[int], np.random.Generator]


class Field:
    """One array of a dataset."""

    def __init__(self, x: Lazy, window: int | None, patch: Shape) -> None:
        """`patch` is empty for an array that is not cut, whose rows go with each patch."""
        self.window, self.patch = window, patch
        self.inner = x.shape[1 : x.ndim - len(patch)]
        self.shape = (*([window] if window else []), *self.inner, *patch)  # of a sample
        self.dtype = np.dtype(object) if is_text(x) else x.dtype.newbyteorder("=")
        self._itemsize = max(x.dtype.itemsize, _TEXT_BYTES if is_text(x) else 0)

    def block(self, extent: Sequence[int]) -> Shape:
        """The shape of so many rows, and of so much along the axes that patches cut."""
        return (extent[0], *self.inner, *extent[1 : 1 + len(self.patch)])

    def block_bytes(self, extent: Sequence[int]) -> int:
        return math.prod(self.block(extent)) * self._itemsize

    def selection(self, rows: Any, area: Region) -> Selection:
        return (rows, *whole(self.inner), *area[: len(self.patch)])

    def empty(self, shape: Shape) -> np.ndarray:
        return np.empty(shape, object) if self.dtype.hasobject else host_array(shape, self.dtype)

    def sample(self, block: np.ndarray, origin: Sequence[int]) -> np.ndarray:
        """A view of one sample."""
        row, *corner = origin
        cut = [slice(at, at + n) for at, n in zip(corner, self.patch, strict=False)]
        return block[(slice(row, row + self.window) if self.window else row, ..., *cut)]

    def gather(self, block: np.ndarray, origins: np.ndarray, out: np.ndarray) -> None:
        if self.patch:
            for number, origin in enumerate(origins.tolist()):
                out[number] = self.sample(block, origin)
        else:
            rows = origins[:, :1] + np.arange(self.window) if self.window else origins[:, 0]
            # In its default mode `take` would fill a buffer of its own first.
            block.take(rows, 0, out, "clip")


class _Axis(NamedTuple):
    """The rows, or an axis that patches cut."""

    length: int  # origins lie before this
    size: int  # of a sample
    pitch: int  # origins are multiples of this

    @property
    def halo(self) -> int:
        return self.size - self.pitch

    def rounded(self, step: int) -> int:
        """The nearest length that a piece can have, upwards."""
        return -(-max(1, min(step, self.length)) // self.pitch) * self.pitch


class Pieces:
    """The fields of a dataset, in chunks that suit its pieces, and the grid of those pieces."""

    def __init__(
        self,
        arrays: Sequence[Lazy],
        starts: Starts,
        *,
        window: int | None,
        patch: Shape,
        crops: int | None,
        shuffle: bool,
    ) -> None:
        space, is_cut = _space(arrays, patch)
        self.fields = [
            Field(x, window, patch if cut else ()) for x, cut in zip(arrays, is_cut, strict=True)
        ]
        self._starts = np.sort(starts) if shuffle and isinstance(starts, np.ndarray) else starts
        self._crops, self._window = crops, window or 1
        self._axes = [_Axis(arrays[0].shape[0] - self._window + 1, self._window, 1)]
        for n, p in zip(space, patch, strict=True):
            self._axes.append(_Axis(n - p + 1, p, 1) if crops else _Axis(n // p * p, p, p))
        self.total = len(starts) * (crops or math.prod(x.length // x.pitch for x in self._axes[1:]))

        # The other half of the memory is for decoding, computing, and the batches.
        self.memory = task_memory(arrays[0])
        room = self.memory // 2
        if (least := self._bytes([axis.pitch for axis in self._axes])) > room:
            raise ValueError(
                f"ArrayDataset needs {memory_repr(2 * least)} for samples of shape "
                f"{' and '.join(str(field.shape) for field in self.fields)}, which exceeds "
                f"allowed_mem ({memory_repr(self.memory)}): pass patch=, or allow more memory"
            )
        is_sorted = isinstance(self._starts, range) or bool((np.diff(self._starts) >= 0).all())
        self.steps = self._chosen_steps(arrays, room, shuffle=shuffle, is_sorted=is_sorted)
        self.extent = self._extent(self.steps)
        self._edges = self._row_edges(is_sorted=is_sorted)
        self._cells = [-(-x.length // n) for x, n in zip(self._axes, self.steps, strict=True)][1:]

        each = self._bytes(self.steps)
        self.in_a_pool = min(room // each, max(_PIECES_IN_A_POOL, _LEAST_POOL // each))
        # Mixing comes first: the next pool is read ahead only in memory that is to spare.
        self.reads_ahead = 2 * self.in_a_pool * each <= room
        arrays = list(map(self._suited, arrays, self.fields))
        self.sources = Sources(arrays)
        # What a thread holds while it reads a piece of a stored array.
        self.reading_bytes = max(
            3 * chunk_bytes(x) + field.block_bytes(self.extent)
            for x, field in zip(arrays, self.fields, strict=True)
        )

    def _extent(self, steps: Sequence[int]) -> list[int]:
        """How much is read along each axis for a piece of these lengths."""
        return [step + axis.halo for step, axis in zip(steps, self._axes, strict=True)]

    def _bytes(self, steps: Sequence[int]) -> int:
        cells = math.prod(
            step // x.pitch for step, x in zip(steps[1:], self._axes[1:], strict=True)
        )
        origins = steps[0] * (self._crops or cells) * len(steps) * _INDEX_BYTES
        return origins + sum(field.block_bytes(self._extent(steps)) for field in self.fields)

    def _chosen_steps(
        self, arrays: Sequence[Lazy], room: int, *, shuffle: bool, is_sorted: bool
    ) -> list[int]:
        """The lengths of a piece: whole chunks of the largest array, unless those are too large."""
        axes = self._axes
        pairs = zip(arrays, self.fields, strict=True)
        # The chunks break ties, as ranks may list the variables of one store in different orders.
        largest, field = max(pairs, key=lambda x: (x[1].patch, x[0].nbytes, chunk_shape(x[0])))
        rows, *rest = (max(n, 1) for n in chunk_shape(largest))
        chunks = zip(axes, (rows, *rest[len(field.inner) :]), strict=True)
        steps = [axis.rounded(math.lcm(n, axis.pitch)) for axis, n in chunks]
        whole_rows = [steps[0], *(axis.rounded(axis.length) for axis in axes[1:])]
        if not shuffle and self._bytes(whole_rows) <= room // 2:
            steps = whole_rows  # so that patches come row by row

        def grow(axis: int, longest: int, most_bytes: int) -> None:
            """Lengthen the piece by whole units, as far as both limits allow."""
            times = range(2, -(-min(longest, axes[axis].length) // units[axis]) + 1)

            def with_length(count: int) -> list[int]:
                return [*steps[:axis], axes[axis].rounded(count * units[axis]), *steps[axis + 1 :]]

            fitting = bisect_left(times, most_bytes + 1, key=lambda n: self._bytes(with_length(n)))
            steps[axis] = max(steps[axis], with_length(1 + fitting)[axis])

        def shrink(most_bytes: int, shortest: Callable[[_Axis], int]) -> None:
            for number, axis in enumerate(axes):
                least = axis.rounded(shortest(axis))
                while steps[number] > least and self._bytes(steps) > most_bytes:
                    steps[number] = max(least, axis.rounded(-(-steps[number] // 2)))

        if self._bytes(steps) > room // 2:
            shrink(room // 16, lambda axis: axis.halo)
            shrink(room, lambda axis: 1)
        units = list(steps)
        is_computed = any(stored_form(x) is None for x in arrays)
        least = _LEAST_COMPUTED if is_computed else _LEAST_STORED
        for number in reversed(range(len(axes))):
            grow(number, axes[number].length, min(least, room // 16))
        for halos, count in _HALOS_AND_PIECES:
            for number, axis in enumerate(axes):
                # A halo costs the whole of each chunk that it reaches into.
                grow(number, halos * -(-axis.halo // units[number]) * units[number], room // count)
        if not is_sorted:  # the more rows are read together, the more of them share a chunk
            grow(0, axes[0].length, min(_LEAST_POOL, room // 4))
        return steps

    def _row_edges(self, *, is_sorted: bool) -> np.ndarray:
        """Where in the list of starts each stretch begins, and where the last one ends."""
        starts, step = self._starts, self.steps[0]
        if not is_sorted:
            edges: Any = np.arange(0, len(starts), self.extent[0] // self._window)
        elif isinstance(starts, range):
            edges = -((starts.start - np.arange(0, self._axes[0].length, step)) // starts.step)
        else:
            edges = np.flatnonzero(np.diff(starts // step)) + 1
        return np.unique(np.clip([0, *edges, len(starts)], 0, len(starts)))

    def _suited(self, x: Lazy, field: Field) -> Lazy:
        """The field's array, in memory or in a copy if many pieces would read one of its chunks."""
        lengths = [max(n, 1) for n in field.block(self.steps)]
        if not x.size or isinstance(stored_form(x), np.ndarray):
            return x
        is_shared = not field.patch and math.prod(self._cells) > 1
        fits = can_read_in(x, lengths)
        if (is_shared or not fits) and x.nbytes * len(self.fields) <= self.memory // 8:
            held = np.empty(x.shape, x.dtype)
            with closing(Reader(Sources([x]), on_cpu=False)) as reader:
                reader.read([(whole(x.shape), held)], self.memory // 4, 1)
            return as_lazy(held, x.spec)
        return x if fits else persisted([rechunked(x, lengths)])[0]

    def sizes(self, draw: Draw) -> np.ndarray:
        """How many samples each piece has. Pieces are numbered by stretch, and then by cell."""
        rows, cells = np.diff(self._edges), math.prod(self._cells)
        if self._crops and cells > 1:
            drawn = (self._drawn(stretch, draw)[1] for stretch in range(len(rows)))
            return np.ravel([np.bincount(each, minlength=cells) for each in drawn]).astype(int)
        sizes: Any = rows * (self._crops or 1)
        for axis, step in zip(self._axes[1:], self.steps[1:], strict=True):
            if not self._crops:
                lengths = np.diff([*range(0, axis.length, step), axis.length])
                sizes = np.multiply.outer(sizes, lengths // axis.pitch)
        return sizes.ravel()

    def origins(self, piece: int, draw: Draw) -> np.ndarray:
        """A row for each sample of the piece, in the order in which they come unshuffled."""
        stretch, cell = divmod(piece, math.prod(self._cells))
        if self._crops:
            origins, cells = self._drawn(stretch, draw)
            return origins[cells == cell]
        along = [self._starts_in(stretch)]
        places = map(int, np.unravel_index(cell, self._cells))
        for axis, step, place in zip(self._axes[1:], self.steps[1:], places, strict=True):
            along.append(np.arange(place * step, min((place + 1) * step, axis.length), axis.pitch))
        return np.stack(np.meshgrid(*along, indexing="ij"), -1).reshape(-1, len(along))

    def _starts_in(self, stretch: int) -> np.ndarray:
        own = self._starts[self._edges[stretch] : self._edges[stretch + 1]]
        return np.arange(own.start, own.stop, own.step) if isinstance(own, range) else own

    def _drawn(self, stretch: int, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        """The origins of a stretch's crops, and the cell in which each lies."""
        rows = np.repeat(self._starts_in(stretch), self._crops or 0)
        limits = [axis.length for axis in self._axes[1:]]
        corners = draw(stretch).integers(limits, size=(len(rows), len(limits)))
        cells = np.ravel_multi_index(tuple((corners // self.steps[1:]).T), self._cells)
        return np.column_stack([rows, corners]), np.asarray(cells)

    def read(
        self, read: Callable[..., None], origins: np.ndarray, blocks: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Fill each field's block with what these samples need. Gives their origins in it."""
        starts = np.unique(origins[:, 0])
        rows = np.unique(starts[:, None] + np.arange(self._window)) if self._window > 1 else starts
        low = origins[:, 1:].min(axis=0)
        high = origins[:, 1:].max(axis=0) + [axis.size for axis in self._axes[1:]]
        area = tuple(map(slice, low.tolist(), high.tolist()))
        extent = [len(rows), *(high - low).tolist()]
        read(
            [
                (field.selection(simplest(rows), area), block[whole(field.block(extent))])
                for field, block in zip(self.fields, blocks, strict=True)
            ]
        )
        return np.column_stack([np.searchsorted(rows, origins[:, 0]), origins[:, 1:] - low])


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
