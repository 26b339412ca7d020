"""Building the graph. Inside a task most of these return at once; outside one they compute."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from torchcubed._task import current_task, note_fallback, note_mode, span
from torchcubed.devices import dtypes
from torchcubed.devices.driver import CPU
from torchcubed.devices.registry import driver
from torchcubed.devices.transfers import move
from torchcubed.kernels.evaluate import call_on_device, evaluate, take_threads
from torchcubed.kernels.node import Kind, Node, Operation, pending_order
from torchcubed.kernels.rewrites import quicker_chain

# Longer graphs are cut, which bounds compile time and the depth of every walk over one.
MAX_PENDING = 160
_ONLY_CPU = frozenset([CPU])
_broadcast_shapes = lru_cache(1024)(np.broadcast_shapes)

Shape = tuple[int, ...]
Ranges = tuple[range, ...]


def default_device() -> torch.device:
    task = current_task()
    return task.device if task else CPU


def leaf(tensor: torch.Tensor, dtype: np.dtype[Any], *, view_of: Node | None = None) -> Node:
    """Wrap a storage tensor, which nobody may write to while the node is alive."""
    node = Node(Kind.LEAF, tuple(tensor.shape), dtype, tensor.device)
    node.settle(tensor)
    if view_of is not None:
        node.inputs = view_of.inputs if view_of.kind is Kind.LEAF and view_of.inputs else (view_of,)
    return node


def constant(value: np.generic, device: torch.device | None = None) -> Node:
    """A scalar. It is an input of the graph, so another value needs no new kernel."""
    device = device or default_device()
    tensor = dtypes.from_numpy(np.array(value))
    if device != CPU and driver(device.type).holds(value.dtype):
        tensor = driver(device.type).scalar(tensor, device)
    node = leaf(tensor, value.dtype)
    node.constant = value
    return node


def from_host(array: np.ndarray, device: torch.device | None = None, *, copy: bool) -> Node:
    """Put a NumPy array on a device. Without `copy`, nobody may write to it afterwards."""
    dtype = dtypes.native(array.dtype)
    if array.ndim == 0:
        return constant(array.astype(dtype).flat[0], device)
    if array.size and any(
        n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True)
    ):
        distinct = array[tuple(slice(None if step else 1) for step in array.strides)]
        return broadcast(from_host(distinct, device, copy=copy), array.shape)
    node = leaf(dtypes.from_numpy(array, copy=copy), dtype)
    return to_device(node, device or default_device())


def to_host(node: Node) -> np.ndarray:
    """The value as a NumPy array. It may share the node's memory: do not write to it."""
    if node.constant is not None:
        return np.array(node.constant)
    if node.kind is Kind.BROADCAST:
        return np.broadcast_to(to_host(node.inputs[0]), node.shape)
    return dtypes.to_numpy(move(tensor_of(node), CPU), node.dtype)


def tensor_of(node: Node) -> torch.Tensor:
    """The storage tensor. Do not write to it."""
    if node.tensor is None:
        evaluate([node])
    assert node.tensor is not None
    return node.tensor


def part_of(node: Node, part: tuple[slice, ...]) -> Node:
    """An ascending slice of each axis. Pending pointwise work stays so, for just that part."""
    ranges = tuple(range(n)[each] for n, each in zip(node.shape, part, strict=True))
    return _part(node, ranges, {})


def _part(node: Node, ranges: Ranges, found: dict[tuple[Node, Ranges], Node]) -> Node:
    if tuple(map(len, ranges)) == node.shape:
        return node
    if (node, ranges) not in found:
        if (operation := node.operation) and node.kind is Kind.POINTWISE:
            inputs = [_part(s, _ranges_in(s.shape, node.shape, ranges), found) for s in node.inputs]
            found[node, ranges] = pointwise(operation, inputs, node.dtype)
        else:
            key = tuple(slice(r.start, r.stop, r.step) for r in ranges)
            found[node, ranges] = leaf(tensor_of(node)[key], node.dtype, view_of=node)
    return found[node, ranges]


def _ranges_in(own: Shape, shape: Shape, ranges: Ranges) -> Ranges:
    """What some ranges of a result take from an operand, which may be broadcast."""
    axes = zip(own[::-1], shape[::-1], ranges[::-1], strict=False)
    return tuple(taken if n == length else range(n) for n, length, taken in axes)[::-1]


def to_device(node: Node, device: torch.device) -> Node:
    """The value on `device`, or on the CPU if `device` cannot hold its dtype."""
    if node.device != device:
        device = device_for("to_device", device, node.dtype)
    if node.device == device:
        return node
    if node.constant is not None:
        return constant(node.constant, device)
    if node.kind is Kind.BROADCAST:
        return broadcast(to_device(node.inputs[0], device), node.shape)
    return leaf(move(tensor_of(node), device), node.dtype)


def device_for(function: str, device: torch.device, *needed: np.dtype[Any]) -> torch.device:
    """`device` if it holds all of these dtypes, or else the CPU, with a report."""
    if device != CPU:
        for dtype in needed:
            if not driver(device.type).holds(dtype):
                note_fallback(function, f"{device.type} devices lack {dtype}, so it ran on the CPU")
                return CPU
    return device


def pointwise(operation: Operation, inputs: Sequence[Node], dtype: np.dtype[Any]) -> Node:
    """Apply `operation` with broadcasting. The inputs already have the dtypes that it takes."""
    shape = _broadcast_shape([node.shape for node in inputs])
    # Working on what was broadcast, and broadcasting afterwards, is less work.
    distinct = [node.inputs[0] if node.kind is Kind.BROADCAST else node for node in inputs]
    device, operands = _together(operation.name, distinct, dtype)
    if operands[0].operation and (chain := quicker_chain(operation, operands, dtype)):
        node = chain[0]
        for each, gives in chain[1]:
            node = pointwise(each, (node,), gives)
        return broadcast(node, shape)
    distinct_shape = _broadcast_shape([node.shape for node in operands])
    node = Node(Kind.POINTWISE, distinct_shape, dtype, device, operands, operation)
    return broadcast(_append(node), shape)


def reduce(operation: Operation, node: Node, axes: tuple[int, ...]) -> Node:
    """Reduce sorted, non-negative `axes` to length one. The dtype stays."""
    if not axes:
        return node
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(node.shape))
    if node.kind is Kind.CONCAT and node.axes[0] in axes and operation.merge:
        # Cubed merges partial results by concatenating and reducing them.
        merged, *others = (reduce(operation, part, axes) for part in node.inputs)
        for other in others:
            merged = pointwise(operation.merge, (merged, other), node.dtype)
        return merged
    # Pending work is still reduced, so that an edge chunk of length one needs no other kernel.
    is_data = node.kind is Kind.BROADCAST or node.tensor is not None
    if is_data and all(node.shape[axis] == 1 for axis in axes):
        return node
    if node.kind is Kind.REDUCE and set(axes) <= set(node.axes):
        return node
    return _append(Node(Kind.REDUCE, shape, node.dtype, node.device, (node,), operation, axes))


def rearrange(node: Node, axes: tuple[int | None, ...]) -> Node:
    """Permute, insert and drop axes, as `Kind.REARRANGE` says."""
    if node.kind is Kind.REARRANGE and node.tensor is None:
        node, axes = node.inputs[0], tuple(None if a is None else node.axes[a] for a in axes)
    if axes == tuple(range(len(node.shape))):
        return node
    shape = tuple(1 if axis is None else node.shape[axis] for axis in axes)
    return _append(Node(Kind.REARRANGE, shape, node.dtype, node.device, (node,), axes=axes))


def broadcast(node: Node, shape: tuple[int, ...]) -> Node:
    """`shape` must be one to which the node broadcasts."""
    if node.shape == shape:
        return node
    source = node.inputs[0] if node.kind is Kind.BROADCAST else node
    return _append(Node(Kind.BROADCAST, shape, node.dtype, node.device, (source,)))


def concat(nodes: Sequence[Node], axis: int) -> Node:
    """Join nodes of one dtype, whose shapes agree, along a non-negative axis."""
    first = nodes[0]
    parts = [node for node in nodes if node.shape[axis]] or [first]
    if len(parts) == 1:
        return parts[0]
    device, operands = _together("concat", parts, first.dtype)
    length = sum(node.shape[axis] for node in parts)
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    return _append(Node(Kind.CONCAT, shape, first.dtype, device, operands, axes=(axis,)))


def concat_part(node: Node, ranges: Ranges) -> Node | None:
    """The input of a pending `concat` that these ranges select, if they select just one.

    Cubed merges two variances by joining them and taking them apart again.
    """
    if node.kind is Kind.CONCAT:
        start = 0
        for part in node.inputs:
            whole = list(map(range, part.shape))
            whole[node.axes[0]] = range(start, start := start + part.shape[node.axes[0]])
            if tuple(whole) == ranges:
                return part
    return None


def run_now(
    name: str, function: Callable[..., Any], inputs: Sequence[Node], *, computes: bool = True
) -> Any:
    """Call a torch function, which the graph has no node for, on the storage tensors of `inputs`.

    Returns what it returns. `computes` is False for a function that only moves data.
    """
    _, operands = _together(name, inputs)
    evaluate(operands)
    take_threads()
    if computes:
        note_mode("eager")
    with span("compute"):
        return call_on_device(name, function, [tensor_of(node) for node in operands])


def _together(
    name: str, nodes: Sequence[Node], *result_dtypes: np.dtype[Any]
) -> tuple[torch.device, tuple[Node, ...]]:
    """Choose the device for an operation, and bring its operands there."""
    if {node.device for node in nodes} == _ONLY_CPU:
        return CPU, tuple(nodes)
    # Scalars follow the arrays, and arrays on the CPU follow those on an accelerator.
    arrays = [node for node in nodes if node.constant is None] or nodes
    device = next((node.device for node in arrays if node.device != CPU), CPU)
    device = device_for(name, device, *result_dtypes, *(node.dtype for node in nodes))
    return device, tuple(to_device(node, device) for node in nodes)


def _broadcast_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    distinct = {shape for shape in shapes if shape} or {()}
    return distinct.pop() if len(distinct) == 1 else _broadcast_shapes(*shapes)


def _append(node: Node) -> Node:
    task = current_task()
    node.pending_count = 1 + sum(source.pending_count for source in node.inputs)
    for source in node.inputs:
        if source.constant is None:
            node.held = node.held | source.held if node.held else source.held
    free_view = node.pending_count == 1 and node.kind in (Kind.REARRANGE, Kind.BROADCAST)
    if task is None or task.debug or free_view or _too_large(node, task.pending_limit):
        evaluate([node])
    return node


def _too_large(node: Node, byte_limit: int) -> bool:
    if node.pending_count > MAX_PENDING or sum(node.held.values()) > byte_limit:
        # The running count has a shared input once for each path to it, and some are now computed.
        order = pending_order([node])
        held = {source for each in order for source in each.inputs if source.tensor is not None}
        node.pending_count, node.held = len(order), _bytes_behind(held)
    return node.pending_count > MAX_PENDING or sum(node.held.values()) > byte_limit


def _bytes_behind(nodes: set[Node]) -> dict[int, int]:
    """Views of one array, such as a stencil's, hold no more than the array."""
    seen: Counter[Node] = Counter()
    for node in nodes:
        seen[node.owner] += sum(node.held.values())
    return {id(owner): min(nbytes, owner.nbytes) for owner, nbytes in seen.items()}
