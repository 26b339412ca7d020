"""From an index, as NumPy reads it, to view steps and arrays of positions."""

import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed.array_api.array import Array
from torchcubed.array_api.operands import NeedsNumpy, cast, operand, result_node
from torchcubed.array_api.reduce import stored_range
from torchcubed.array_api.views import Rearrange, Shape, Slice, Step
from torchcubed.kernels import record
from torchcubed.kernels.node import Node

INDEX = np.dtype("int64")
_INVALID = (
    "only integers, slices (`:`), ellipsis (`...`), newaxis (`None`) and integer or boolean "
    "arrays are valid indices"
)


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
        try:
            return np.broadcast_shapes(*(node.shape for node in self.positions))
        except ValueError:
            shapes = " ".join(str(node.shape) for node in self.positions)
            raise IndexError(
                f"shape mismatch: indexing arrays could not be broadcast together: {shapes}"
            ) from None

    @property
    def result_shape(self) -> Shape:
        after = self.first + len(self.positions)
        return (*self.shape[: self.first], *self.index_shape, *self.shape[after:])


def index_items(key: Any, device: torch.device) -> list[Any]:
    """Each part of `key` as an int, a slice, None, an ellipsis or a node."""
    return [_item(each, device) for each in (key if isinstance(key, tuple) else (key,))]


def _item(item: Any, device: torch.device) -> Any:
    if type(item) in (int, slice) or item is None or item is ...:
        return item
    if not isinstance(item, Array | np.ndarray | torch.Tensor | bool) and hasattr(
        item, "__index__"
    ):
        return operator.index(item)
    try:
        node = operand(item, device)
    except NeedsNumpy:
        raise IndexError(_INVALID) from None
    if 0 in node.shape and isinstance(item, list | tuple | range):
        return cast(node, INDEX)
    if node.dtype.kind not in "biu":
        raise IndexError(_INVALID)
    return node


def parse(items: list[Any], shape: Shape, device: torch.device) -> Selection:
    ellipses = sum(item is ... for item in items)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    used = sum(map(_axes_used, items))
    if used > len(shape):
        raise IndexError(
            f"too many indices for array: array is {len(shape)}-dimensional, "
            f"but {used} were indexed"
        )
    advanced = any(type(item) is Node for item in items)
    ranges = [range(n) for n in shape]
    axes: list[int | None] = []
    positions: dict[int, Node] = {}
    places = []
    axis = 0
    for place, item in enumerate(items if ellipses else [*items, ...]):
        if item is None:
            axes.append(None)
        elif item is ...:
            axes += range(axis, axis + len(shape) - used)
            axis += len(shape) - used
        elif type(item) is slice:
            ranges[axis] = _tidy(ranges[axis][item])
            axes.append(axis)
            axis += 1
        elif not advanced:
            check_bounds(item, item, axis, shape[axis])
            ranges[axis] = range(item % shape[axis], item % shape[axis] + 1)
            axis += 1
        else:
            places.append(place)
            if type(item) is int:
                check_bounds(item, item, axis, shape[axis])
                item = record.constant(np.int64(item), device)
            count = _axes_used(item)
            for offset, node in enumerate(_positions(item, axis, shape[axis : axis + count])):
                positions[len(axes)] = node
                axes.append(axis + offset if count else None)
            axis += count

    first = min(positions, default=0)
    if places and places[-1] - places[0] >= len(places):  # separated arrays go to the front
        first = 0
        axes = [axes[i] for i in positions] + [a for i, a in enumerate(axes) if i not in positions]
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
        tuple(positions.values()),
        first,
        is_view=not advanced and bool(axes or ellipses),
        may_repeat=any(type(item) is Node and item.dtype != bool for item in items),
    )
    # Checked here, because on CUDA a bad index ruins the device for the whole process.
    if advanced and 0 not in selection.index_shape and selection.may_repeat:
        for index, node in enumerate(selection.positions, first):
            check_bounds(*stored_range(node), axes[index] or 0, selection.shape[index])
    return selection


def _axes_used(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return len(item.shape) if type(item) is Node and item.dtype == bool else 1


def _tidy(selected: range) -> range:
    """The same range with no negative start, and no step unless it takes one."""
    if len(selected) > 1:
        return selected
    return range(selected[0], selected[0] + 1) if selected else range(0)


def _positions(node: Node, axis: int, lengths: Shape) -> list[Node]:
    if node.dtype != bool:
        return [cast(node, INDEX)]
    for offset, (given, wanted) in enumerate(zip(node.shape, lengths, strict=True)):
        if given not in (wanted, 0):
            raise IndexError(
                f"boolean index did not match indexed array along axis {axis + offset}; size of "
                f"axis is {wanted} but size of corresponding boolean axis is {given}"
            )
    return true_positions(node if node.shape else record.rearrange(node, (None,)), computes=False)


def true_positions(mask: Node, *, computes: bool) -> list[Node]:
    found = record.run_now("nonzero", torch.nonzero, [mask], computes=computes)
    return [result_node(column, INDEX, ()) for column in found.unbind(1)]


def check_bounds(lowest: int, highest: int, axis: int, length: int) -> None:
    if lowest < -length or highest >= length:
        index = highest if highest >= length else lowest
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")
