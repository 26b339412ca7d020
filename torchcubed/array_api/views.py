"""The steps that lead from an array to a view of it.

Each step can `read` a node, `edit` the part of a tensor that it selects, and be taken `on_numpy`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from torchcubed.devices.dtypes import NUMPY_DTYPES
from torchcubed.kernels import record
from torchcubed.kernels.node import Kind, Node, rearranged

Shape = tuple[int, ...]
Edit = Callable[[torch.Tensor], object]


class Slice(NamedTuple):
    """A range of each axis."""

    ranges: tuple[range, ...]

    def read(self, node: Node) -> Node:
        if _is_uniform(node):
            return _refilled(node, tuple(map(len, self.ranges)))
        if joined := record.concat_part(node, self.ranges):
            return joined
        part = self._ascending(record.tensor_of(node))
        if axes := self._reversed_axes():
            return record.leaf(part.flip(axes), node.dtype)
        return record.leaf(part, node.dtype, view_of=node)

    def edit(self, tensor: torch.Tensor, change: Edit) -> None:
        part = self._ascending(tensor)
        if axes := self._reversed_axes():
            flipped = part.flip(axes)
            change(flipped)
            part.copy_(flipped.flip(axes))
        else:
            change(part)

    def on_numpy(self, array: np.ndarray) -> np.ndarray:
        return array[
            tuple(slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in self.ranges)
        ]

    def _ascending(self, tensor: torch.Tensor) -> torch.Tensor:
        ranges = (r if r.step > 0 else r[::-1] for r in self.ranges)
        return tensor[tuple(slice(r.start, r.stop, r.step) for r in ranges)]

    def _reversed_axes(self) -> list[int]:
        return [axis for axis, r in enumerate(self.ranges) if r.step < 0]


class Rearrange(NamedTuple):
    """Axes permuted, inserted and dropped, as `Kind.REARRANGE` says."""

    axes: tuple[int | None, ...]

    def read(self, node: Node) -> Node:
        if _is_uniform(node):
            return _refilled(node, self.shape_from(node.shape))
        return record.rearrange(node, self.axes)

    def edit(self, tensor: torch.Tensor, change: Edit) -> None:
        change(rearranged(tensor, self.axes))

    def on_numpy(self, array: np.ndarray) -> np.ndarray:
        kept = [axis for axis in self.axes if axis is not None]
        dropped = [axis for axis in range(array.ndim) if axis not in kept]
        return array.transpose(kept + dropped).reshape(self.shape_from(array.shape))

    def shape_from(self, shape: Shape) -> Shape:
        return tuple([1 if axis is None else shape[axis] for axis in self.axes])


class Reshape(NamedTuple):
    shape: Shape

    def read(self, node: Node) -> Node:
        if _is_uniform(node):
            return _refilled(node, self.shape)
        return record.leaf(record.tensor_of(node).reshape(self.shape), node.dtype, view_of=node)

    def edit(self, tensor: torch.Tensor, change: Edit) -> None:
        packed = tensor.contiguous()
        change(packed.view(self.shape))
        if packed is not tensor:
            tensor.copy_(packed)

    def on_numpy(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self.shape)


class Broadcast(NamedTuple):
    shape: Shape

    def read(self, node: Node) -> Node:
        return record.broadcast(node, self.shape)

    def edit(self, tensor: torch.Tensor, change: Edit) -> None:
        raise ValueError("assignment destination is read-only: it was broadcast, so copy it first")

    def on_numpy(self, array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, self.shape)


class ComplexPart(NamedTuple):
    name: str  # "real" or "imag"

    def read(self, node: Node) -> Node:
        part = getattr(record.tensor_of(node), self.name)
        return record.leaf(part, NUMPY_DTYPES[part.dtype], view_of=node)

    def edit(self, tensor: torch.Tensor, change: Edit) -> None:
        change(getattr(tensor, self.name))

    def on_numpy(self, array: np.ndarray) -> np.ndarray:
        return getattr(array, self.name)


class Diagonal(NamedTuple):
    """A diagonal of the last two axes."""

    offset: int

    def read(self, node: Node) -> Node:
        part = record.tensor_of(node).diagonal(self.offset, -2, -1)
        return record.leaf(part, node.dtype, view_of=node)

    def edit(self, tensor: torch.Tensor, change: Edit) -> None:
        raise ValueError("assignment destination is read-only: it is a diagonal, so copy it first")

    def on_numpy(self, array: np.ndarray) -> np.ndarray:
        return array.diagonal(self.offset, -2, -1)


class Strided(NamedTuple):
    """Any view that torch can make. Strides and offset count the array's elements in C order."""

    shape: Shape
    strides: Shape
    offset: int

    @classmethod
    def like(cls, view: torch.Tensor) -> "Strided":
        """The shape, strides and offset that a view of a contiguous tensor has."""
        return cls(tuple(view.shape), view.stride(), int(view.storage_offset()))

    def read(self, node: Node) -> Node:
        tensor = record.tensor_of(node)
        packed = tensor.contiguous()
        return record.leaf(self._of(packed), node.dtype, view_of=node if packed is tensor else None)

    def edit(self, tensor: torch.Tensor, change: Edit) -> None:
        packed = tensor.contiguous()
        change(self._of(packed))
        if packed is not tensor:
            tensor.copy_(packed)

    def on_numpy(self, array: np.ndarray) -> np.ndarray:
        flat, strides = np.ravel(array)[self.offset :], [n * array.itemsize for n in self.strides]
        is_shared = array.flags.c_contiguous and array.flags.writeable
        return np.lib.stride_tricks.as_strided(flat, self.shape, strides, writeable=is_shared)

    def _of(self, packed: torch.Tensor) -> torch.Tensor:
        return packed.as_strided(self.shape, self.strides, packed.storage_offset() + self.offset)


class Windows(NamedTuple):
    """Each run of `length` elements along an axis, in a new last axis."""

    axis: int
    length: int

    def read(self, node: Node) -> Node:
        part = record.tensor_of(node).unfold(self.axis, self.length, 1)
        return record.leaf(part, node.dtype, view_of=node)

    def edit(self, tensor: torch.Tensor, change: Edit) -> None:
        raise ValueError(
            "assignment destination is read-only: its windows overlap, so copy it first"
        )

    def on_numpy(self, array: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(array, self.length, self.axis)


Step = Slice | Rearrange | Reshape | Broadcast | ComplexPart | Diagonal | Strided | Windows


def chained(first: tuple[Step, ...], then: tuple[Step, ...]) -> tuple[Step, ...]:
    """torch copies to reverse, so each part of a reversed view must not reverse all of it first."""
    outer, inner = first[-1] if first else None, then[0] if then else None
    if not (type(outer) is Slice and type(inner) is Slice and outer._reversed_axes()):
        return first + then
    return (*first[:-1], Slice(tuple(map(_within, outer.ranges, inner.ranges))), *then[1:])


def _within(outer: range, inner: range) -> range:
    if not inner:
        return range(0)
    start, step = outer[inner[0]], outer.step * inner.step if len(inner) > 1 else 1
    return range(start, start + step * len(inner), step)


def read_through(steps: tuple[Step, ...], node: Node) -> Node:
    for step in steps:
        node = step.read(node)
    return node


def edit_through(steps: tuple[Step, ...], tensor: torch.Tensor, change: Edit) -> None:
    if steps:
        steps[0].edit(tensor, lambda part: edit_through(steps[1:], part, change))
    else:
        change(tensor)


def numpy_through(steps: tuple[Step, ...], array: np.ndarray) -> np.ndarray:
    for step in steps:
        array = step.on_numpy(array)
    return array


def constant_of(node: Node) -> np.generic | None:
    """The value of every element, if the host knows that they are all the same."""
    return _unbroadcast(node).constant


def _unbroadcast(node: Node) -> Node:
    return node.inputs[0] if node.kind is Kind.BROADCAST else node


def _is_uniform(node: Node) -> bool:
    return constant_of(node) is not None


def _refilled(node: Node, shape: Shape) -> Node:
    return record.broadcast(_unbroadcast(node), shape)
