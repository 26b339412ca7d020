"""From an index of a chunk to view steps and arrays of positions."""

import operator
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed.array_api.array import Array
from torchcubed.array_api.operands import NeedsNumpy, cast, operand, result_node
from torchcubed.array_api.reduce import stored_range
from torchcubed.array_api.rules.keys import (
    INVALID_INDEX,
    broadcast_indices,
    check_bounds,
    parse_key,
)
from torchcubed.array_api.views import Rearrange, Shape, Slice, Step
from torchcubed.devices.driver import CPU
from torchcubed.kernels import record
from torchcubed.kernels.node import Node

INDEX = np.dtype("int64")


class Selection(NamedTuple):
    """A view of shape `shape`, in which `positions` then index the axes from `first` on."""

    steps: tuple[Step, ...]
    shape: Shape
    positions: tuple[Node, ...] = ()
    first: int = 0
    # NumPy gives a copy for one element, and for any index that holds an array.
    is_view: bool = True
    may_repeat: bool = False

    @property
    def index_shape(self) -> Shape:
        return broadcast_indices([node.shape for node in self.positions])

    @property
    def result_shape(self) -> Shape:
        after = self.first + len(self.positions)
        return (*self.shape[: self.first], *self.index_shape, *self.shape[after:])


def index_items(key: Any) -> list[Any]:
    """Each part of `key` as an int, a slice, None, an ellipsis or a node.

    Indices from the host stay there until they are used, so checking them waits for no device.
    """
    return list(map(_item, key if isinstance(key, tuple) else (key,)))


def _item(item: Any) -> Any:
    if type(item) in (int, slice) or item is None or item is ...:
        return item
    if not isinstance(item, Array | np.ndarray | torch.Tensor | bool) and hasattr(
        item, "__index__"
    ):
        return operator.index(item)
    try:
        node = operand(item, CPU)
    except NeedsNumpy:
        raise IndexError(INVALID_INDEX) from None
    if 0 in node.shape and isinstance(item, list | tuple | range):
        return cast(node, INDEX)
    if node.dtype.kind not in "biu":
        raise IndexError(INVALID_INDEX)
    return node


def parse(items: list[Any], shape: Shape, valid_axes: Container[int] = ()) -> Selection:
    """The positions along `valid_axes` are known to be in range, and are not read."""
    key = parse_key(items, shape)
    ranges, axes, first = list(map(_tidy, key.ranges)), key.layout, 0
    # For each array of positions, the axis that it indexes. A flag indexes a new axis.
    positions: list[tuple[int | None, Node]] = []
    for axis, node in key.arrays.items():
        is_mask = node.dtype == bool
        nodes = true_positions(node, computes=False) if is_mask else [cast(node, INDEX)]
        positions += enumerate(nodes, axis)
    for flag in key.flags:
        positions.append((None, true_positions(record.rearrange(flag, (None,)), computes=False)[0]))
    if positions:
        first = axes.index(...)
        axes[first : first + 1] = [axis for axis, _ in positions]
    lengths = tuple(map(len, ranges))
    steps: list[Step] = []
    if any(r != range(n) for r, n in zip(ranges, shape, strict=True)):
        steps.append(Slice(tuple(ranges)))
    rearrange = Rearrange(tuple(axes))
    if axes != list(range(len(shape))):
        steps.append(rearrange)
    selection = Selection(
        tuple(steps),
        rearrange.shape_from(lengths),
        tuple(node for _, node in positions),
        first,
        is_view=not positions and (bool(axes) or ... in items),
        may_repeat=any(node.dtype != bool for node in key.arrays.values()),
    )
    # Checked here, because on CUDA a bad index ruins the device for the whole process.
    if positions and 0 not in selection.index_shape and selection.may_repeat:
        for index, node in enumerate(selection.positions, first):
            if axes[index] not in valid_axes:
                check_bounds(*stored_range(node), axes[index] or 0, selection.shape[index])
    return selection


def _tidy(selected: range) -> range:
    """The same range with no negative start, and no step unless it takes one."""
    if len(selected) > 1:
        return selected
    return range(selected[0], selected[0] + 1) if selected else range(0)


def true_positions(mask: Node, *, computes: bool) -> list[Node]:
    found = record.run_now("nonzero", torch.nonzero, [mask], computes=computes)
    return [result_node(column, INDEX, ()) for column in found.unbind(1)]
