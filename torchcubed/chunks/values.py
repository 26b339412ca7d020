"""A chunk between two functions: immutable, on its device, and perhaps not yet computed."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import torch_holds
from torchcubed.devices.registry import driver
from torchcubed.kernels import record
from torchcubed.kernels.node import Kind, Node

# A NumPy array only where torch lacks the dtype. A dict holds the fields of a structured chunk.
Value = Node | np.ndarray | dict[str, Any]


def map_fields(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {field: map_fields(function, part) for field, part in value.items()}
    return function(value)


def fields_of(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        for part in value.values():
            yield from fields_of(part)
    else:
        yield value


def nodes_of(value: Any) -> list[Node]:
    return [part for part in fields_of(value) if isinstance(part, Node)]


def device_of(value: Value) -> torch.device:
    return next((node.device for node in nodes_of(value) if node.device != CPU), CPU)


def on_device(value: Value, device: torch.device) -> Value:
    return map_fields(
        lambda part: record.to_device(part, device) if isinstance(part, Node) else part, value
    )


def from_host(array: np.ndarray, device: torch.device, *, copy: bool = False) -> Value:
    """A value on `device`, contiguous unless broadcast, so that one kernel serves every source."""
    if not torch_holds(array.dtype):
        return array.copy() if copy else array
    if not array.ndim:  # unlike a scalar in a function, it is reported if it cannot go there
        device = record.device_for("to_device", device, array.dtype.newbyteorder("="))
    elif 0 not in array.strides and (copy or not array.flags.c_contiguous):
        staged = driver(device.type).staging_array(array.shape, array.dtype.newbyteorder("="))
        staged[...] = array
        array, copy = staged, False
    return record.from_host(array, device, copy=copy)


def to_host(value: Value) -> Any:
    """The value as NumPy's arrays, which may share its memory."""
    return map_fields(lambda part: record.to_host(part) if isinstance(part, Node) else part, value)


def part_of(value: Value, region: tuple[slice, ...]) -> Value:
    def view(part: Any) -> Any:
        if isinstance(part, Node):
            return record.leaf(record.tensor_of(part)[region], part.dtype, view_of=part)
        return part[region]

    return map_fields(view, value)


def settle(value: Any, device: torch.device) -> None:
    """Make the evaluated nodes that `value` has on a device safe for other threads to read."""
    if device != CPU:
        nodes = [node for node in nodes_of(value) if node.device == device]
        distinct = [node.inputs[0] if node.kind is Kind.BROADCAST else node for node in nodes]
        driver(device.type).settle(list(map(record.tensor_of, distinct)))


def held_bytes(value: Value) -> int:
    """The memory that keeping the value keeps alive. A view keeps all of what it is cut from."""
    return sum(map(_held_bytes, fields_of(value)))


def _held_bytes(part: Any) -> int:
    if isinstance(part, Node):
        return part.owner.nbytes
    owner = part.base if hasattr(getattr(part, "base", None), "nbytes") else part
    if isinstance(owner, np.ndarray) and owner.dtype.kind in "OT":  # its elements point elsewhere
        return owner.nbytes + sum(map(sys.getsizeof, owner.flat))
    return int(owner.nbytes)
