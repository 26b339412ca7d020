"""One pass over a share of a dataset's samples: reading pools of pieces, and emptying them."""

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from torchcubed.devices.limits import core_count
from torchcubed.lazy.pytorch.pieces import Field, Pieces
from torchcubed.lazy.pytorch.sources import Reader

_MOST_THREADS = 8
# Copying fewer bytes of a batch takes little longer than handing them to another thread.
_WORTH_A_THREAD = 4 << 20
# What random numbers are for. Each purpose has streams of its own.
_PIECES, _CROPS, _SPLIT_PIECE, _POOL = range(4)


class Pool(NamedTuple):
    """A block of each field, and the origins in it of the samples, in the order of their use."""

    blocks: list[np.ndarray]
    origins: np.ndarray


class _Part(NamedTuple):
    """The samples of a piece that fall to one worker."""

    piece: int
    start: int
    stop: int


class Pools:
    """All pieces lie end to end, in an order that every process derives from seed and epoch."""

    def __init__(self, pieces: Pieces, seed: int, epoch: int, *, shuffle: bool) -> None:
        self._pieces, self._seed, self._epoch, self._shuffle = pieces, seed, epoch, shuffle
        self._draw = partial(self._random, _CROPS)

    def of(self, share: range, skipped: int) -> Iterator[Pool]:
        """The pools of these positions among all samples, less the first `skipped` of them."""
        if skipped >= len(share):
            return
        pieces, cores = self._pieces, _cores()
        with closing(Reader(pieces.sources, on_cpu=get_worker_info() is not None)) as reader:
            least, room = max(pieces.reading_bytes, reader.task_bytes, 1), pieces.memory // 4
            threads = max(1, min(cores if reader.takes_threads else 1, room // least))
            spare = max(room // threads - reader.task_bytes, 0)
            read = partial(reader.read, spare_bytes=spare, cores=cores // threads)
            slots = pieces.in_a_pool if self._shuffle else min(pieces.in_a_pool, 2 * threads)
            groups = self._groups(share, slots)
            # Blocks of one size are reused.
            fill = partial(self._filled, read, threads, len(groups[0]), share.start)
            pools = itertools.starmap(fill, _resumed(groups, skipped))
            for pool in _read_ahead(pools) if pieces.reads_ahead else pools:
                yield pool
                pool.blocks.clear()  # free for the next pool, although the consumer has the list

    def _random(self, *purpose: int) -> np.random.Generator:
        key = (self._epoch, *purpose)
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))

    def _groups(self, share: range, slots: int) -> list[np.ndarray]:
        """A row for each part of each pool. Pools are about equal, so that the last mixes too."""
        sizes = self._pieces.sizes(self._draw)
        order = np.flatnonzero(sizes)
        if self._shuffle:
            self._random(_PIECES).shuffle(order)
        sizes = sizes[order]
        firsts = np.cumsum(sizes) - sizes
        starts, stops = (np.clip(end - firsts, 0, sizes) for end in (share.start, share.stop))
        parts = np.column_stack([order, starts, stops])[starts < stops]
        return np.array_split(parts, -(-len(parts) // slots))

    def _filled(
        self, read: Any, threads: int, slots: int, first: int, number: int, parts: Any, skipped: int
    ) -> Pool:
        """Read the pool of this `number`, in the share that begins at `first`."""
        pieces = self._pieces
        rows, *area = pieces.extent
        blocks = [field.empty(field.block((slots * rows, *area))) for field in pieces.fields]

        def fill(slot: int, part: _Part) -> np.ndarray:
            own = [block[slot * rows : (slot + 1) * rows] for block in blocks]
            origins = pieces.read(read, self._origins(part), own)
            origins[:, 0] += slot * rows
            return origins

        with _mapping(threads) as apply:
            found = apply(fill, range(slots), itertools.starmap(_Part, parts.tolist()))
            origins = np.concatenate(list(found))
        if self._shuffle:
            origins = origins[self._random(_POOL, first, number).permutation(len(origins))]
        return Pool(blocks, origins[skipped:])

    def _origins(self, part: _Part) -> np.ndarray:
        origins = self._pieces.origins(part.piece, self._draw)
        if self._shuffle and part.stop - part.start < len(origins):
            # The workers that share a piece agree on this order.
            origins = origins[self._random(_SPLIT_PIECE, part.piece).permutation(len(origins))]
        return origins[part.start : part.stop]


def _resumed(groups: list[np.ndarray], skipped: int) -> Iterator[tuple[int, np.ndarray, int]]:
    """The pools that still have samples: their numbers, their parts, and how many to skip."""
    for number, parts in enumerate(groups):
        size = int((parts[:, 2] - parts[:, 1]).sum())
        if skipped < size:
            yield number, parts, skipped
        skipped = max(skipped - size, 0)


def _read_ahead(pools: Iterator[Pool]) -> Iterator[Pool]:
    """Read each pool while the one before is in use. A loop that stops early leaves no thread."""
    with ThreadPoolExecutor(1, "torchcubed-dataset") as executor:
        coming = executor.submit(next, pools, None)
        while pool := coming.result():
            coming = executor.submit(next, pools, None)
            yield pool


def samples(pools: Iterator[Pool], fields: list[Field]) -> Iterator[list[np.ndarray]]:
    for blocks, origins in pools:
        for origin in map(np.ndarray.tolist, origins):
            yield [field.sample(blocks[n], origin).copy() for n, field in enumerate(fields)]


def batches(
    pools: Iterator[Pool], fields: list[Field], left: int, size: int
) -> Iterator[list[np.ndarray]]:
    """`left` samples in batches of `size`, each of which may draw on several pools."""
    batch, filled = list[np.ndarray](), 0
    nbytes = size * sum(math.prod(each.shape) * each.dtype.itemsize for each in fields)
    threads = max(1, min(_cores(), nbytes // _WORTH_A_THREAD))

    def gather(blocks: list[np.ndarray], origins: np.ndarray, at: int) -> None:
        for field, block, out in zip(fields, blocks, batch, strict=True):
            field.gather(block, origins, out[at : at + len(origins)])

    with _mapping(threads) as apply:
        for blocks, origins in pools:
            while len(origins):
                if not filled:
                    batch = [x.empty((min(size, left), *x.shape)) for x in fields]
                taken, origins = origins[: size - filled], origins[size - filled :]
                firsts = range(0, len(taken), -(-len(taken) // threads))
                shares = [taken[first : first + firsts.step] for first in firsts]
                list(apply(partial(gather, blocks), shares, [filled + each for each in firsts]))
                filled += len(taken)
                if filled == len(batch[0]):
                    left, filled = left - filled, 0
                    yield batch


def _cores() -> int:
    """A `DataLoader`'s worker is one of several, each of which torch gives one thread."""
    return 1 if get_worker_info() else min(core_count(), _MOST_THREADS)


@contextmanager
def _mapping(threads: int) -> Iterator[Any]:
    """Gives a `map` that calls its function on so many threads."""
    with ThreadPoolExecutor(threads, "torchcubed-dataset") as executor:
        yield executor.map if threads > 1 else map
