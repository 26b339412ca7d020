"""`ArrayDataset`: lazy arrays as the samples of a training loop."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed
from torch.utils.data import IterableDataset, get_worker_info

from torchcubed.devices.dtypes import from_numpy, to_torch
from torchcubed.devices.limits import core_count
from torchcubed.lazy.pytorch.arguments import lazy_arrays, lengths, whole_number
from torchcubed.lazy.pytorch.pieces import Pieces
from torchcubed.lazy.pytorch.sources import Reader

Sample = tuple[Any, ...]
_MOST_THREADS = 8


class _Part(NamedTuple):
    """The samples of a piece that fall to one worker."""

    piece: int
    size: int  # of the whole piece
    start: int
    stop: int


class ArrayDataset(IterableDataset[Sample]):
    """An `IterableDataset` of tuples of tensors: the arrays' rows, or batches of them.

    >>> x = cubed.ones((10, 3), chunks=(4, 3), spec=spec)
    >>> dataset = torchcubed.ArrayDataset(x, x[:, 0], batch_size=4, shuffle=True)
    >>> [tuple(inputs.shape) for inputs, labels in dataset]
    [(4, 3), (4, 3), (2, 3)]

    The workers of a `DataLoader` and the ranks of `torch.distributed` share out the rows, so that
    each comes once an epoch. Each process holds at most `allowed_mem`. What many rows depend on,
    such as a mean, is computed once, when the dataset is made.

    Args:
        batch_size: Yield batches, for `DataLoader(dataset, batch_size=None)`.
        patch: Cut the last axes of each row into a grid of patches of this shape, which are then
            the samples. What is left at the ends is dropped.
        shuffle: Mix the samples of many chunks, in an order that `seed` and `set_epoch` decide.
        drop_last: Leave out the fewest samples that give every rank as many full batches.
    """

    def __init__(
        self,
        *arrays: Any,
        batch_size: int | None = None,
        patch: Sequence[int] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self._batch = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._seed = whole_number("seed", seed, 0)
        shape = () if patch is None else lengths("patch", patch, 1)
        self._pieces = Pieces(lazy_arrays("ArrayDataset", arrays), shape, shuffle=self._shuffle)
        # In shared memory, because persistent workers keep their copies of the dataset.
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
        self._senders_rank = 0, 1

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Give every rank the same number."""
        self._epoch.numpy()[...] = whole_number("epoch", epoch, 0)

    def __len__(self) -> int:
        """How many samples or batches this rank gets in an epoch."""
        return -(-len(self._share_of_rank()) // (self._batch or 1))

    def __iter__(self) -> Iterator[Sample]:
        share, worker = self._share_of_rank(), get_worker_info()
        if worker:  # whole batches, so that the number of workers changes no count
            batch, count, workers = self._batch or 1, len(self), worker.num_workers
            first, last = (-(-count * each // workers) for each in (worker.id, worker.id + 1))
            share = share[first * batch : last * batch]
        windows = self._windows(share, int(self._epoch), in_worker=worker is not None)
        return _batches(windows, len(share), self._batch) if self._batch else _samples(windows)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is in no process group.
        return vars(self) | {"_senders_rank": self._rank()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epoch.share_memory_()

    def _rank(self) -> tuple[int, int]:
        if distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return self._senders_rank

    def _share_of_rank(self) -> range:
        """Positions among the samples of all the pieces, which lie end to end in some order."""
        (rank, ranks), total = self._rank(), self._pieces.total
        if self._drop_last:
            total -= total % (ranks * (self._batch or 1))
        return range(total * rank // ranks, total * (rank + 1) // ranks)

    def _random(self, epoch: int, *purpose: int) -> np.random.Generator:
        return np.random.default_rng(
            np.random.SeedSequence(self._seed, spawn_key=(epoch, *purpose))
        )

    def _parts(self, share: range, epoch: int, room: int) -> Iterator[list[_Part]]:
        """The parts of each window. Windows are about equal, so that the last mixes well too."""
        sizes = self._pieces.sizes()
        order = np.arange(len(sizes))
        if self._shuffle:
            self._random(epoch).shuffle(order)
        stops = np.cumsum(sizes[order])
        mine = np.arange(
            np.searchsorted(stops, share.start, "right"), np.searchsorted(stops, share.stop) + 1
        )
        for places in np.array_split(mine, -(-len(mine) // room)):
            parts = []
            for piece, stop in zip(order[places].tolist(), stops[places].tolist(), strict=True):
                size = int(sizes[piece])
                start = stop - size
                parts.append(
                    _Part(piece, size, max(share.start - start, 0), min(share.stop, stop) - start)
                )
            yield parts

    def _windows(self, share: range, epoch: int, *, in_worker: bool) -> Iterator["_Window"]:
        if not share:
            return
        pieces = self._pieces
        threads = min(core_count(), _MOST_THREADS, pieces.memory // 4 // pieces.reading_bytes())
        threads = 1 if in_worker else max(threads, 1)
        room = max(1, pieces.window // pieces.longest)
        room = min(room if self._shuffle else min(room, 2 * threads), len(pieces.sizes()))
        readers = [Reader(field.x, on_cpu=in_worker) for field in pieces.fields]
        for number, field in enumerate(pieces.fields):
            if pieces.is_small[number]:
                readers[number].hold(field.empty(field.x.shape))
        stored = [n for n, reader in enumerate(readers) if reader.is_stored]
        computed = [n for n, reader in enumerate(readers) if not reader.is_stored]

        def window(count: int, parts: list[_Part]) -> _Window:
            buffers = [each.empty((room * pieces.longest, *each.shape)) for each in pieces.fields]

            def read(numbers: list[int], part: _Part, offset: int) -> None:
                for n in numbers:
                    out = buffers[n][offset : offset + part.size]
                    pieces.fields[n].read(readers[n], pieces.box(part.piece), out)

            offsets = np.cumsum([0, *(part.size for part in parts[:-1])]).tolist()
            with ThreadPoolExecutor(threads, "torchcubed-dataset") as pool:
                apply: Any = pool.map if threads > 1 else map
                list(apply(partial(read, stored), parts, offsets))
            list(map(partial(read, computed), parts, offsets))
            pairs = zip(parts, offsets, strict=True)
            order = np.concatenate([at + self._chosen(part, epoch) for part, at in pairs])
            if self._shuffle:
                self._random(epoch, share.start, count).shuffle(order)
            return _Window(buffers, order)

        windows = itertools.starmap(window, enumerate(self._parts(share, epoch, room)))
        for each in _read_ahead(windows) if pieces.reads_ahead else windows:
            yield each
            each.buffers.clear()  # back to the pool, although the consumer still has the list

    def _chosen(self, part: _Part, epoch: int) -> np.ndarray:
        if self._shuffle and part.stop - part.start < part.size:
            # The workers that share a piece agree on this order.
            return self._random(epoch, part.piece).permutation(part.size)[part.start : part.stop]
        return np.arange(part.start, part.stop)


class _Window(NamedTuple):
    """Samples in memory, and the order in which they are wanted."""

    buffers: list[np.ndarray]
    order: np.ndarray


def _read_ahead(windows: Iterator[_Window]) -> Iterator[_Window]:
    """Read each window while the one before is in use. A loop that stops early leaves no thread."""
    with ThreadPoolExecutor(1, "torchcubed-dataset") as pool:
        coming = pool.submit(next, windows, None)
        while window := coming.result():
            coming = pool.submit(next, windows, None)
            yield window


def _samples(windows: Iterator[_Window]) -> Iterator[Sample]:
    for buffers, order in windows:
        for index in order:
            yield tuple(_given(each[index, ...].copy()) for each in buffers)


def _batches(windows: Iterator[_Window], left: int, size: int) -> Iterator[Sample]:
    batch, filled = list[np.ndarray](), 0
    for buffers, order in windows:
        while len(order):
            if not filled:
                batch = [np.empty((min(size, left), *x.shape[1:]), x.dtype) for x in buffers]
            taken, order = order[: size - filled], order[size - filled :]
            for n, target in enumerate(batch):
                # In its default mode `take` would fill a buffer of its own first.
                buffers[n].take(taken, 0, target[filled : filled + len(taken)], "clip")
            filled += len(taken)
            if filled == len(batch[0]):
                left, filled = left - filled, 0
                yield tuple(map(_given, batch))


def _given(values: np.ndarray) -> Any:
    return values.tolist() if values.dtype.hasobject else to_torch(from_numpy(values), values.dtype)
