"""Sharing out memory between running tasks and resident chunks."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from cubed.spec import Spec
from cubed.utils import memory_repr

from torchcubed.devices.driver import CPU
from torchcubed.devices.limits import available_memory
from torchcubed.devices.names import resolve_devices
from torchcubed.devices.registry import driver
from torchcubed.plan.steps import Role, Step

# The share of spare memory that chunks may take. Allocators keep some of what has been freed.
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
            room = spare_bytes([step], spec) * workers
            budget.resident_bytes[CPU] = min(room, available_memory() * 3 // 8)
        else:
            kind = driver(device.type)
            allowed = step.options.allowed_device_mem or kind.memory(device)
            if allowed is None:  # the device does not say, so take it to be like the host
                allowed = spec.allowed_mem * workers
            check_device_fits(step, str(device), allowed)
            slots = min(kind.tasks_at_once or workers, allowed // max(step.task_bytes, 1))
            budget.task_slots[device] = slots
            budget.resident_bytes[device] = int(_USABLE * (allowed - slots * step.task_bytes))
    return budget


def spare_bytes(steps: Iterable[Step], spec: Spec) -> int:
    """The host memory that one worker has left beside any task."""
    largest = max((step.task_bytes for step in steps), default=0)
    return int(_USABLE * (spec.allowed_mem - spec.reserved_mem - largest))


def check_host_fits(steps: Iterable[Step], spec: Spec) -> None:
    step = max(steps, key=lambda step: step.task_bytes, default=None)
    if step is None or step.task_bytes <= spec.allowed_mem - spec.reserved_mem:
        return
    op = step.ops[-1]
    problem = (
        f"Projected blockwise memory ({memory_repr(step.task_bytes + spec.reserved_mem)}) exceeds "
        f"allowed_mem ({memory_repr(spec.allowed_mem)}), including reserved_mem "
        f"({memory_repr(spec.reserved_mem)}) for {step.name}: {op.label}"
        + (f", built at {op.line}" if op.line else "")
    )
    _refuse(step, problem, spec.allowed_mem - spec.reserved_mem, "memory")


def check_device_fits(step: Step, device: str, allowed: int) -> None:
    if step.task_bytes <= allowed:
        return
    limit = "allowed_device_mem" if step.options.allowed_device_mem else "its free memory"
    problem = (
        f"A task of {step.ops[-1].label} ({step.name}) needs {memory_repr(step.task_bytes)} on "
        f"{device}, which exceeds {limit} ({memory_repr(allowed)})"
    )
    _refuse(step, problem, allowed, "device memory")


def _refuse(step: Step, problem: str, allowed: int, memory: str) -> None:
    """Say what would fit."""
    weights = sum(op.weight_bytes for op in step.ops)
    stored = [each for each in step.variables.values() if each.role is not Role.VIRTUAL]
    largest = max(stored, key=lambda variable: variable.chunk_bytes)
    chunk = list(largest.grid.largest)
    elements = math.prod(chunk) * (allowed - weights) // max(step.task_bytes - weights, 1)
    if elements < 1:
        share = f", as the weights of its model take {memory_repr(weights)}" if weights else ""
        raise ValueError(f"{problem}. No chunk size would fit{share}: allow more {memory}")
    while math.prod(chunk) > elements:
        axis = chunk.index(max(chunk))
        chunk[axis] = (chunk[axis] + 1) // 2
    raise ValueError(
        f"{problem}. Its chunks are {largest.grid.largest}: chunks of {tuple(chunk)} "
        f"({memory_repr(math.prod(chunk) * largest.dtype.itemsize)}) would fit"
    )
