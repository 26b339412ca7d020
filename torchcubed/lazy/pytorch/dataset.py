"""`ArrayDataset`: lazy arrays as the samples of a training loop."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from torchcubed.devices.dtypes import from_numpy, to_torch
from torchcubed.lazy.pytorch.arguments import lengths, whole_number
from torchcubed.lazy.pytorch.epochs import Epochs
from torchcubed.lazy.pytorch.pieces import Pieces
from torchcubed.lazy.pytorch.pools import Pools, batches, samples
from torchcubed.lazy.pytorch.samples import Structure, arrays_of, starts_of


@dataclass
class _Progress:
    """How far a pass has come."""

    epoch: int
    count: int  # of the passes that had begun once it did
    given: int = 0  # samples
    has_ended: bool = False


class ArrayDataset(IterableDataset[Any]):
    """An `IterableDataset` of tensors: the arrays' rows, windows of rows, or batches of them.

    >>> x = cubed.ones((10, 3), chunks=(4, 3), spec=spec)
    >>> dataset = torchcubed.ArrayDataset(x, x[:, 0], batch_size=4, shuffle=True)
    >>> [tuple(inputs.shape) for inputs, labels in dataset]
    [(4, 3), (4, 3), (2, 3)]
    >>> [tuple(each["x"].shape) for each in torchcubed.ArrayDataset({"x": x}, window=6, stride=4)]
    [(6, 3), (6, 3)]

    A sample is a tuple with a tensor for each array and a dict for each dict or xarray Dataset. One
    dict or Dataset alone gives dicts. The workers of a `DataLoader` and the ranks of
    `torch.distributed` share out the samples, so that each comes once an epoch. Each process holds
    at most `allowed_mem`. What many rows depend on, such as a mean, is computed once, when the
    dataset is made.

    Args:
        window: Make each sample this many consecutive rows, along a new first axis.
        stride: Start a sample at every so many rows.
        crops: Draw this many patches from each row or window, at new places in each epoch.
        rows: Use only these: a slice, positions or a mask. No window reaches outside them.
        batch_size: Yield batches, for `DataLoader(dataset, batch_size=None)`.
        patch: Cut patches of this shape from the last axes, which are then the samples. Without
            `crops` they form a grid, and what is left at the ends is dropped.
        shuffle: Mix the samples of many chunks, in a new order on each pass. See `set_epoch`.
        drop_last: Leave out the fewest samples that give every rank as many full batches.
    """

    def __init__(
        self,
        *arrays: Any,
        window: int | None = None,
        stride: int = 1,
        crops: int | None = None,
        rows: Any = None,
        batch_size: int | None = None,
        patch: Sequence[int] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        window, crops, self._batch = (
            None if value is None else whole_number(name, value, 1)
            for name, value in (("window", window), ("crops", crops), ("batch_size", batch_size))
        )
        stride, self._seed = whole_number("stride", stride, 1), whole_number("seed", seed, 0)
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        shape = () if patch is None else lengths("patch", patch, 1)
        if crops and not shape:
            raise TypeError(f"crops={crops} needs the shape of each crop: pass patch= too")
        lazies, self._structure = arrays_of(arrays, len(shape)), Structure(arrays)
        starts = starts_of(lazies[0].shape[0], rows, window or 1, stride)
        self._pieces = Pieces(
            lazies, starts, window=window, patch=shape, crops=crops, shuffle=self._shuffle
        )
        self._epochs = Epochs()
        self._latest: _Progress | None = None  # of the passes in this process
        self._loaded: Mapping[str, Any] | None = None  # the state from which the next one resumes

    def set_epoch(self, epoch: int) -> None:
        """Fix the order and the crops of all passes from now on. Give every rank the same number.

        Until it is called, the passes are epochs 0, 1, 2 and so on.
        """
        self._epochs.fix(epoch := whole_number("epoch", epoch, 0))
        if self._latest and self._latest.epoch != epoch:
            self._latest = None
        if self._loaded and self._loaded["epoch"] != epoch:
            self._loaded = None

    def state_dict(self) -> dict[str, Any]:
        """Where this process is in its pass, or else which epoch comes next.

        A `DataLoader`'s workers have copies of the dataset. For their places, use torchdata's
        `StatefulDataLoader`, which asks each of them.
        """
        latest, count = self._latest, self._epochs.count
        if self._loaded:
            return dict(self._loaded)
        if latest and latest.count == count and not latest.has_ended:
            return self._state(latest.epoch, latest.given)
        return self._state(self._epochs.epoch_of(count), None)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`. It reads only the pieces that it still needs."""
        if not {"epoch", "given", "order"} <= state.keys():
            raise ValueError(
                f"This is not the state of an ArrayDataset: it has the keys {list(state)}. Give a "
                "loader's state to that loader"
            )
        self._latest, self._loaded = None, None if state["given"] is None else dict(state)
        if not self._loaded:
            self._epochs.continue_from(state["epoch"])

    def __len__(self) -> int:
        """How many samples or batches this rank gets in an epoch."""
        return -(-len(self._share_of_rank()) // (self._batch or 1))

    def __iter__(self) -> Iterator[Any]:
        loaded, self._loaded = self._loaded, None
        if loaded:
            return _Pass(self, self._resumed(loaded))
        before = self._epochs.begin()
        self._latest = _Progress(self._epochs.epoch_of(before), before + 1)
        return _Pass(self, self._latest)

    def _state(self, epoch: int, given: int | None) -> dict[str, Any]:
        return {"epoch": epoch, "given": given, "order": self._order()}

    def _order(self) -> dict[str, Any]:
        """What decides the order of a worker's samples, beside the epoch and its own place."""
        worker, pieces = get_worker_info(), self._pieces
        return {
            "seed": self._seed,
            "shuffle": self._shuffle,
            "batch_size": self._batch,
            "drop_last": self._drop_last,
            "samples": pieces.total,
            "ranks": self._epochs.rank.of,
            "workers": worker.num_workers if worker else 0,
            "pool (from chunks and allowed_mem)": [pieces.in_a_pool, *pieces.extent],
        }

    def _resumed(self, state: Mapping[str, Any]) -> _Progress:
        saved = state["order"]
        if changes := [
            f"{name} was {saved.get(name)} and is {value}"
            for name, value in self._order().items()
            if saved.get(name) != value
        ]:
            raise ValueError(
                f"ArrayDataset can't resume in mid-epoch, as its order differs: "
                f"{', '.join(changes)}. Restore that, or start the epoch again with "
                f"set_epoch({state['epoch']}) and no state"
            )
        self._epochs.continue_from(count := state["epoch"] + 1)
        self._latest = _Progress(state["epoch"], count, state["given"])
        return self._latest

    def _share_of_rank(self) -> range:
        """Positions among the samples of all the pieces, which lie end to end in some order."""
        (rank, ranks), total = self._epochs.rank, self._pieces.total
        if self._drop_last:
            total -= total % (ranks * (self._batch or 1))
        return range(total * rank // ranks, total * (rank + 1) // ranks)

    def _items(self, progress: _Progress) -> Iterator[Any]:
        share, worker = self._share_of_rank(), get_worker_info()
        if worker:  # whole batches, so that the number of workers changes no count
            batch, count, workers = self._batch or 1, len(self), worker.num_workers
            first, last = (-(-count * each // workers) for each in (worker.id, worker.id + 1))
            share = share[first * batch : last * batch]
        fields, left = self._pieces.fields, len(share) - progress.given
        order = Pools(self._pieces, self._seed, progress.epoch, shuffle=self._shuffle)
        pools = order.of(share, progress.given)
        size = self._batch
        for arrays in batches(pools, fields, left, size) if size else samples(pools, fields):
            progress.given += size or 1
            yield self._structure.filled(list(map(_given, arrays)))
        progress.has_ended = True


class _Pass(Iterator[Any]):
    """A pass has a state of its own, which `StatefulDataLoader` restores after the dataset's.

    So a worker that had finished its share stays finished, while the others finish theirs.
    """

    def __init__(self, dataset: ArrayDataset, progress: _Progress) -> None:
        self._dataset, self._progress = dataset, progress
        self._items = dataset._items(progress)

    def __next__(self) -> Any:
        return next(self._items)

    def state_dict(self) -> dict[str, Any]:
        return self._dataset._state(self._progress.epoch, self._progress.given)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._progress = self._dataset._resumed(state)
        self._items = self._dataset._items(self._progress)


def _given(values: np.ndarray) -> Any:
    return values.tolist() if values.dtype.hasobject else to_torch(from_numpy(values), values.dtype)
