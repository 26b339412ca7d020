"""The nodes of the recorded graph."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch


class Kind(Enum):
    LEAF = "leaf"
    POINTWISE = "pointwise"
    # `axes` are reduced to length one.
    REDUCE = "reduce"
    # Output axis i is input axis `axes[i]`, or new if that is None. Axes left out have length one.
    REARRANGE = "rearrange"
    BROADCAST = "broadcast"
    # Along `axes[0]`.
    CONCAT = "concat"


@dataclass(frozen=True, eq=False)
class Operation:
    """A pointwise function or a reduction, for particular dtypes. Compared by identity."""

    # Unique, such as "add[float32]": the kernel cache knows the operation by it.
    name: str
    # Takes storage tensors and never writes to them. A reduction also takes its axes, keeps them
    # with length one, and gives the same answer when it is applied to its own partial results.
    eager: Callable[..., torch.Tensor]
    # What the compiler traces in its place, or None if the compiler cannot be trusted with it.
    # It must not read sizes or values.
    traced: Callable[..., torch.Tensor] | None
    # For a reduction: the pointwise operation that merges two results.
    merge: "Operation | None" = None
    # `eager` on the CPU with `out=`, which for a pointwise operation may be one of its operands.
    into: Callable[..., object] | None = None


class Node:
    """An immutable array value: a tensor, or the operation that will give one.

    A node whose tensor is a view keeps its `inputs`. So whoever holds only a weak reference to a
    node knows, once it is dead, that no other node can see its memory.
    """

    __slots__ = (
        "__weakref__",
        "axes",
        "constant",
        "device",
        "dtype",
        "held",
        "inputs",
        "kind",
        "operation",
        "pending_count",
        "shape",
        "tensor",
        "times_computed",
    )

    def __init__(
        self,
        kind: Kind,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        device: torch.device,
        inputs: tuple["Node", ...] = (),
        operation: Operation | None = None,
        axes: tuple[Any, ...] = (),
    ) -> None:
        self.kind = kind
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.inputs = inputs
        self.operation = operation
        self.axes = axes
        self.tensor: torch.Tensor | None = None
        # The value of a scalar that came from the host, readable without waiting for a device.
        self.constant: np.generic | None = None
        self.times_computed = 0
        # Upper bounds on the pending operations behind this node, and on the bytes of each tensor
        # that they hold. Those are known by their nodes' ids, so as not to keep them alive.
        self.pending_count = 0
        self.held: dict[int, int] = {}

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def owner(self) -> "Node":
        """The node whose memory this evaluated node is a view of, or this node itself."""
        node = self
        while node.inputs:
            node = node.inputs[0]
        return node

    def settle(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.pending_count = 0
        if self.kind in (Kind.REARRANGE, Kind.BROADCAST):
            self.held = self.inputs[0].held
        else:
            self.kind, self.inputs, self.operation = Kind.LEAF, (), None
            self.held = {id(self): self.nbytes}


def pending_order(roots: Iterable[Node]) -> list[Node]:
    """The nodes without a tensor that `roots` need, each after its inputs."""
    order: list[Node] = []
    visited: set[Node] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, inputs_done = stack.pop()
        if inputs_done:
            order.append(node)
        elif node.tensor is None and node not in visited:
            visited.add(node)
            stack.append((node, True))
            stack += [(source, False) for source in reversed(node.inputs)]
    return order


def rearranged(tensor: torch.Tensor, axes: tuple[int | None, ...]) -> torch.Tensor:
    """Apply `Kind.REARRANGE`."""
    kept = [axis for axis in axes if axis is not None]
    if dropped := [axis for axis in range(tensor.ndim) if axis not in kept]:
        tensor = tensor.squeeze(dropped)
    if kept != sorted(kept):
        tensor = tensor.permute([sorted(kept).index(axis) for axis in kept])
    for position, axis in enumerate(axes):
        if axis is None:
            tensor = tensor.unsqueeze(position)
    return tensor
