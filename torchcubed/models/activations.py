"""Measuring the memory that a call of a model holds, operation by operation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchcubed.devices.torch_internals import tree_leaves, watching_operations
from torchcubed.models.strides import Strided, strided

# A margin for what allocators round up, and for kernels' scratch memory that is not listed below.
MARGIN = 1.25


class Meter:
    """Inside `with meter.watching`, it notes the bytes of the new tensors at each operation.

    It raises MemoryError from the first operation that holds more than `limit`.
    """

    def __init__(self, given: Sequence[Any], limit: float = math.inf) -> None:
        self._limit = limit
        self.watching = watching_operations(self._seen)
        self.levels = [sum(each.nbytes for each in _dense(given))]
        self.operations: set[str] = set()
        self.strided: list[Strided] = []
        self._live: dict[StorageWeakRef, int] = {}

    def _seen(self, name: str, args: Sequence[Any], result: Any) -> None:
        self._live = {memory: size for memory, size in self._live.items() if not memory.expired()}
        old = {StorageWeakRef(each.untyped_storage()) for each in _dense(args)}
        for storage in (each.untyped_storage() for each in _dense(result)):
            if (memory := StorageWeakRef(storage)) not in old:
                self._live[memory] = storage.nbytes()
        self.operations.add(name)
        if found := strided(name, args, result):
            self.strided.append(found)
        held = self.levels[0] + sum(self._live.values())
        self.levels.append(held + _scratch_bytes(name, args, result))
        if self.levels[-1] > self._limit:
            raise MemoryError(f"{name} holds {self.levels[-1]} bytes")


class Activations(NamedTuple):
    """The bytes that are held at each operation for one row, and for each further row."""

    first: np.ndarray
    further: np.ndarray

    @classmethod
    def of(cls, one: Meter, two: Meter | None = None) -> "Activations":
        """Extrapolate from a call on one row, and perhaps on two. The peak may move with size."""
        first, second = np.array(one.levels), np.array((two or one).levels)
        if two and len(first) == len(second):
            return cls(first, np.maximum(second - first, 0))
        each = np.array([max(first.max(), -(-second.max() // 2))])
        return cls(each, each)

    def bytes_for(self, rows: int) -> int:
        return math.ceil(MARGIN * (self.first + (rows - 1) * self.further).max())

    def rows_within(self, nbytes: float) -> int:
        """The largest batch that fits, which may be empty."""
        spare = nbytes / MARGIN - self.first
        return max(0, 1 + int((spare // np.maximum(self.further, 1)).min()))


def _dense(values: Any) -> list[torch.Tensor]:
    found = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
    return [each for each in found if each.layout == torch.strided and not each.is_nested]


def _scratch_bytes(name: str, args: Sequence[Any], result: Any) -> int:
    """What an operation allocates and frees before it returns."""
    if name == "convolution":
        x, weight, is_transposed = args[0], args[1], args[6]
        # oneDNN copies all three into its own layout. Without it, torch unfolds every window.
        copies = x.nbytes + weight.nbytes + result.nbytes
        if x.dtype != torch.float64 and torch.backends.mkldnn.is_available():
            return int(copies)
        placed = x if is_transposed else result
        return int(copies + placed.nbytes // placed.shape[1] * math.prod(weight.shape[1:]))
    if name in ("_transformer_encoder_layer_fwd", "_native_multi_head_attention"):
        x, is_layer = args[0], name.endswith("fwd")
        if x.is_nested:
            x = x.to_padded_tensor(0.0)
        heads, hidden = (args[2], args[14].shape[0]) if is_layer else (args[4], 0)
        floats = 8 * x.shape[-1] + 2 * hidden + 2 * heads * x.shape[-2]
        return int(x.nbytes // x.shape[-1] * floats)
    if name == "mkldnn_rnn_layer":  # the four gates of every step
        return int(6 * result[0].nbytes)
    return 0
