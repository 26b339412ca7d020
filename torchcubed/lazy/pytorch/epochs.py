"""Numbering the passes over a dataset, so that all the workers of one pass have one number.

A `DataLoader` gives each worker a copy of the dataset, and tells the original nothing. So the count
is in shared memory. The first worker of a pass takes the next number and leaves a note for the
others, who know it by the loader's seed.
"""

import os
import tempfile
import uuid
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed
from torch.utils.data import get_worker_info

from torchcubed.chunks.locks import exclusive

# On one machine. Ranks that one process starts share this memory, and each counts for itself.
_MOST_RANKS, _MOST_WORKERS = 64, 256
_PASSES_AT_ONCE = 4
_NOT_FIXED = -1

_NOTE = np.dtype([("seed", "i8"), ("workers", "i8"), ("count", "i8"), ("came", "?", _MOST_WORKERS)])
_COUNTER = np.dtype([("count", "i8"), ("fixed", "i8"), ("notes", _NOTE, _PASSES_AT_ONCE)])


class Rank(NamedTuple):
    number: int = 0
    of: int = 1


class Epochs:
    def __init__(self) -> None:
        # The first counter is for a process that is in no group, or not yet.
        nbytes = (1 + _MOST_RANKS) * _COUNTER.itemsize
        self._memory = torch.zeros(nbytes, dtype=torch.uint8, device="cpu").share_memory_()
        self._name = f"torchcubed-epochs-{uuid.uuid4().hex}"
        self._senders_rank = Rank()
        self._counters()["fixed"] = _NOT_FIXED

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is in no process group.
        return vars(self) | {"_senders_rank": self.rank}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._memory.share_memory_()

    @property
    def rank(self) -> Rank:
        if distributed.is_available() and distributed.is_initialized():
            return Rank(distributed.get_rank(), distributed.get_world_size())
        return self._senders_rank

    @property
    def count(self) -> int:
        """How many passes have begun."""
        return int(self._counters()[0]["count"])

    def epoch_of(self, count: int) -> int:
        fixed = int(self._counters()[0]["fixed"])
        return count if fixed == _NOT_FIXED else fixed

    def fix(self, epoch: int) -> None:
        self._counters()["fixed"] = epoch

    def continue_from(self, count: int) -> None:
        counters = self._counters()
        counters["count"], counters["notes"]["workers"] = count, 0

    def begin(self) -> int:
        """Begin a pass, or join the one that another worker began. Gives how many came before."""
        counter, worker = self._counters()[0], get_worker_info()
        if worker is None:
            counter["count"] += 1
            return int(counter["count"]) - 1
        seed, me, notes = worker.seed - worker.id, worker.id % _MOST_WORKERS, counter["notes"]
        with exclusive([os.path.join(tempfile.gettempdir(), self._name)], are_files=True):
            # Persistent workers keep their seed, so a note holds only once for each of them.
            is_open = (notes["seed"] == seed) & (notes["workers"] == worker.num_workers)
            if len(found := np.flatnonzero(is_open & ~notes["came"][:, me])):
                note = notes[found[notes["count"][found].argmin()]]
            else:
                note = notes[counter["count"] % _PASSES_AT_ONCE]
                note["seed"], note["workers"] = seed, worker.num_workers
                note["count"], note["came"] = counter["count"], False
                counter["count"] += 1
            note["came"][me] = True
            return int(note["count"])

    def _counters(self) -> np.ndarray:
        """This rank's counter. With no group they all are: what is set then holds for any rank."""
        counters, rank = self._memory.numpy().view(_COUNTER), self.rank
        return counters if rank.of == 1 else counters[1 + rank.number % _MOST_RANKS :][:1]
