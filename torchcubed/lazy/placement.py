"""The device on which a lazy array's chunks are computed."""

from typing import Any

from torchcubed.compat.functions import Move
from torchcubed.compat.internals import cubed_map_blocks, plan_of
from torchcubed.compat.linked_plans import whole_dag
from torchcubed.devices.names import Device, parse_devices, resolve_devices
from torchcubed.lazy.build import Lazy
from torchcubed.plan.dataflow import array_devices
from torchcubed.plan.options import options_of


def device_of(x: Lazy) -> Device:
    options = options_of(x.spec)
    assert options is not None
    names = options.device
    # Array API code asks at every operation, so the plan is read only where the answer is in it.
    if getattr(plan_of(x), "has_moves", True):
        names = array_devices(whole_dag([plan_of(x)]), options)[x.name]
    try:
        return Device(",".join(map(str, resolve_devices(names))))
    except ValueError:  # the workers may have it though this machine does not
        return Device(",".join(names))


def to_device(x: Lazy, device: Any, /, *, stream: Any = None) -> Lazy:
    """The same array, with its chunks computed on `device`. Nothing moves until it is computed."""
    if stream is not None:
        raise ValueError("to_device takes no stream: torchcubed chooses the streams of its tasks")
    move = Move(parse_devices(device))
    return cubed_map_blocks(move, x, dtype=x.dtype, fusable_with_predecessors=False)


def placed(x: Lazy, device: Any) -> Lazy:
    """For the `device=` of a function: the array, moved unless it is there already."""
    if device is None or options_of(x.spec) is None or device_of(x) == device:
        return x
    return to_device(x, device)
