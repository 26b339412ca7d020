"""The mutable contents that an array shares with its views, over immutable nodes."""

import weakref
from typing import Any

import numpy as np
import torch

from torchcubed.devices.buffers import empty_tensor
from torchcubed.devices.dtypes import to_numpy
from torchcubed.kernels import record
from torchcubed.kernels.node import Kind, Node


class Memory:
    """Holds either a `node`, which anyone may share, or a buffer that is written in place.

    A buffer is handed out as a node too, and is copied before a write if that node still lives.
    """

    __slots__ = ("_buffer", "_given_away", "_loans", "_snapshot", "dtype", "node", "shape")

    _buffer: torch.Tensor
    _given_away: bool
    _loans: list[weakref.ref[Any]]
    _snapshot: weakref.ref[Node] | None

    def __init__(self, node: Node) -> None:
        self.shape, self.dtype = node.shape, node.dtype
        self.node: Node | None = node

    @classmethod
    def of_buffer(cls, tensor: torch.Tensor, dtype: np.dtype[Any], *, exposed: bool) -> "Memory":
        memory = cls(record.leaf(tensor, dtype))
        memory._own(tensor)
        memory._given_away = exposed
        return memory

    @property
    def device(self) -> torch.device:
        return (self.node or self._buffer).device

    @property
    def exposed(self) -> bool:
        """Whether outside code can write to the buffer, so that `read` is good only for now."""
        return self.node is None and (
            self._given_away or any(loan() is not None for loan in self._loans)
        )

    def read(self) -> Node:
        if (node := self.node) is not None:
            return node
        if self.exposed:
            return record.leaf(self._buffer, self.dtype)
        node = self._live_snapshot()
        if node is None:
            node = record.leaf(self._buffer, self.dtype)
            self._snapshot = weakref.ref(node)
        return node

    def replace(self, node: Node) -> None:
        """Overwrite everything with a node of the same shape, dtype and device."""
        if self.exposed:
            self._buffer.copy_(record.tensor_of(node))
            return
        if self.node is None:
            del self._buffer
        self.node = node

    def move_to(self, device: torch.device) -> None:
        self.node = record.to_device(self.read(), device)
        self._buffer = torch.empty(0)

    def writable(self) -> torch.Tensor:
        """The buffer, which no node can see until the next `read`."""
        shared = self.node or self._live_snapshot()
        if shared is not None:
            self._own(packed_copy(record.tensor_of(shared)))
        return self._buffer

    def give_tensor(self) -> torch.Tensor:
        """The buffer, for outside code to keep and to write to."""
        buffer = self.writable()
        self._given_away = True
        return buffer

    def lend_array(self) -> np.ndarray:
        """The same as a NumPy array. The buffer is private again once that and its views die."""
        array = to_numpy(self.writable(), self.dtype)
        self._loans = [loan for loan in self._loans if loan() is not None]
        self._loans.append(weakref.ref(array.base))
        return array

    def _own(self, tensor: torch.Tensor) -> None:
        self._buffer, self._given_away, self._loans, self._snapshot = tensor, False, [], None
        self.node = None  # last, because other threads may be reading

    def _live_snapshot(self) -> Node | None:
        return self._snapshot() if self._snapshot else None


def packed_copy(tensor: torch.Tensor) -> torch.Tensor:
    return empty_tensor(tuple(tensor.shape), tensor.dtype, tensor.device).copy_(tensor)


def copied(node: Node) -> Node:
    """The same value in memory of its own."""
    if node.constant is not None:
        return node
    if node.kind is Kind.BROADCAST:
        return record.broadcast(copied(node.inputs[0]), node.shape)
    return record.leaf(packed_copy(record.tensor_of(node)), node.dtype)
