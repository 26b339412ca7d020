"""Sharing out memory between running tasks and resident chunks."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import psutil
import torch
from cubed.spec import Spec
from cubed.utils import memory_repr

from torchcubed.backend.steps import Role, Step
from torchcubed.devices.driver import CPU
from torchcubed.devices.names import resolve_devices
from torchcubed.devices.registry import driver

# The rest is for what allocators keep after it is freed.
_USABLE = 0.75


class Budget(NamedTuple):
    resident_bytes: dict[torch.device, int]
    task_slots: dict[torch.device, int]  # how many tasks may use an accelerator at once


def share_memory(steps: Iterable[Step], spec: Spec, workers: int) -> Budget:
    """Raises if a device is missing, or too small for one of its steps."""
    largest: dict[torch.device, Step] = {}
    for step in sorted(steps, key=lambda step: step.task_bytes):
        largest.update(dict.fromkeys((CPU, *resolve_devices(step.devices)), step))
    budget = Budget({}, {})
    for device, step in largest.items():
        if device == CPU:
            spare = (spec.allowed_mem - spec.reserved_mem - step.task_bytes) * workers
            spare = min(spare, psutil.virtual_memory().available // 2)
        else:
            allowed = step.options.allowed_device_mem or driver(device.type).memory(device)
            if allowed is None:  # the device does not say, so take it to be like the host
                allowed = spec.allowed_mem * workers
            check_device_fits(step, str(device), allowed)
            slots = budget.task_slots[device] = min(workers, allowed // max(step.task_bytes, 1))
            spare = allowed - slots * step.task_bytes
        budget.resident_bytes[device] = int(_USABLE * spare)
    return budget


def check_device_fits(step: Step, device: str, allowed: int) -> None:
    if step.task_bytes <= allowed:
        return
    stored = [each for each in step.variables.values() if each.role is not Role.VIRTUAL]
    largest = max(stored, key=lambda variable: variable.chunk_bytes)
    elements = math.prod(largest.grid.largest) * allowed // step.task_bytes
    chunk = list(largest.grid.largest)
    while math.prod(chunk) > max(elements, 1):
        axis = chunk.index(max(chunk))
        chunk[axis] = (chunk[axis] + 1) // 2
    raise ValueError(
        f"A task of {step.ops[-1].label} ({step.name}) needs {memory_repr(step.task_bytes)} on "
        f"{device}, which exceeds allowed_device_mem ({memory_repr(allowed)}). Its chunks are "
        f"{largest.grid.largest}: chunks of {tuple(chunk)} "
        f"({memory_repr(math.prod(chunk) * largest.dtype.itemsize)}) would fit"
    )
