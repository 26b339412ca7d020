"""Sharing out memory between tasks and resident chunks, and refusing a plan that cannot fit."""

import copy
import errno
import math
import os
import shutil
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from torchcubed.compat.internals import Spec, memory_repr
from torchcubed.compat.stores import is_local
from torchcubed.devices.driver import CPU
from torchcubed.devices.heap import LEAST_SLACK, MOST_SLACK
from torchcubed.devices.limits import available_memory, core_count, usable_memory
from torchcubed.devices.names import resolve_devices
from torchcubed.devices.registry import driver
from torchcubed.plan.steps import Role, Step
from torchcubed.runtime.placement import usable_devices

# The share of spare memory that chunks may take. Allocators keep some of what has been freed.
_USABLE = 0.75
# This share of a task's bound is for decoding and encoding chunks, which happens on the host. On a
# device it is free for temporaries.
_WORKSPACE_IN_A_TASK = 1 / 6
_WORKSPACE_OF_SPARE = 1 / 8
# The share of a GPU that worker processes may take up before they hold any data.
_FOR_PROCESSES = 1 / 4


class Share(NamedTuple):
    """How tasks share one accelerator."""

    slots: int  # how many may use it at once
    workspace: int  # the bytes that each has for the temporaries of an operation
    resident_bytes: int


class Budget(NamedTuple):
    resident_bytes: dict[torch.device, int]
    shares: dict[torch.device, Share]
    devices: dict[tuple[str, ...], tuple[torch.device, ...]]  # what the steps' names stand for


def share_memory(steps: Iterable[Step], spec: Spec, workers: int) -> Budget:
    """Budget the host and each device. Raises if a device is missing, or too small for a step."""
    ordered = sorted(steps, key=lambda step: step.task_bytes)
    budget = Budget({}, {}, {})
    for names, step in {step.devices: step for step in ordered}.items():
        needed = min(step.task_bytes, step.options.allowed_device_mem or step.task_bytes)
        budget.devices[names] = usable_devices(names, resolve_devices(names), needed)
    largest = {device: step for step in ordered for device in (CPU, *budget.devices[step.devices])}
    for device, step in largest.items():
        if device == CPU:
            room = spare_bytes([step], spec) * workers
            budget.resident_bytes[CPU] = min(room, available_memory() * 3 // 8)
        else:
            # A device that does not report its memory is taken to have as much as the host.
            allowed = allowed_bytes(step, device, spec.allowed_mem * workers)
            check_device_fits(step, str(device), allowed)
            share = share_device(step, allowed, driver(device.type).tasks_at_once or workers)
            budget.shares[device], budget.resident_bytes[device] = share, share.resident_bytes
    return budget


def allowed_bytes(step: Step, device: torch.device, otherwise: int) -> int:
    kind = driver(device.type)
    allowed = step.options.allowed_device_mem or kind.memory(device)
    allowed = otherwise if allowed is None else allowed
    # `allowed_mem` bounds a device that shares the host's memory: it holds one task, and no more.
    return min(allowed, step.task_bytes) if kind.shares_host_memory else allowed


def share_device(step: Step, allowed: int, workers: int) -> Share:
    slots = max(1, min(workers, allowed // max(step.task_bytes, 1)))
    spare = max(0, allowed - slots * step.task_bytes)
    workspace = _WORKSPACE_IN_A_TASK * step.task_bytes + _WORKSPACE_OF_SPARE * spare / slots
    return Share(slots, int(workspace), int(_USABLE * spare))


def processes_for_devices(steps: Iterable[Step], workers: int) -> int:
    """How many worker processes to start, when each takes memory of a GPU just by using it."""
    for names in {step.devices for step in steps}:
        kinds = {name.partition(":")[0].replace("auto", "cuda") for name in names}
        for kind in [each for each in map(driver, kinds) if each.process_bytes]:
            wanted = {"auto", kind.type}.intersection(names)
            devices = [d for d in kind.devices() if wanted or str(d) in names]
            if free := [kind.memory(d) or 0 for d in devices if not kind.defect(d)]:
                each = max(1, int(_FOR_PROCESSES * min(free)) // kind.process_bytes)
                workers = min(workers, each * len(free))
    return workers


def spare_bytes(steps: Iterable[Step], spec: Spec) -> int:
    """The host memory that one worker has left beside any task."""
    largest = max((step.task_bytes for step in steps), default=0)
    return int(_USABLE * (spec.allowed_mem - spec.reserved_mem - largest))


def heap_slack(step: Step, resident_bytes: int) -> int:
    """How much freed memory malloc may keep: half of what is spare and not for chunks."""
    unclaimed = int(resident_bytes * (1 - _USABLE) / _USABLE)
    return min(max(unclaimed // 2, step.task_bytes // 32, LEAST_SLACK), MOST_SLACK)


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


def check_scratch_fits(
    steps: Sequence[Step], spec: Spec, resident: Container[str], resident_bytes: int
) -> None:
    """Up to `resident_bytes` of the resident arrays stay in memory."""
    if spec.zarr_compressor not in ("auto", "default", None):
        return  # its size is known only where it is not compressed, as on a local disk by default
    last_reader = {name: step for step in steps for name in step.rereads}
    live: dict[str, int] = {}
    peak, folder, culprit = 0, "", None
    for step in steps:
        for name in step.outputs:
            variable, grid = step.variables[name], step.grid_of(name)
            if variable.role is not Role.EXTERNAL and is_local(variable.target):
                share = math.prod(map(len, step.chunks)) / max(grid.size, 1)
                live[name], folder = int(variable.nbytes * share), os.fspath(variable.target.store)
        kept = sum(nbytes for name, nbytes in live.items() if name in resident)
        if (needed := sum(live.values()) - min(kept, resident_bytes)) > peak:
            peak, culprit = needed, step
        for name in step.rereads:
            if last_reader[name] is step and step.variables[name].role is Role.INTERMEDIATE:
                live.pop(name, None)
    if culprit is None:
        return
    path = Path(folder).absolute()
    existing = next(each for each in (path, *path.parents) if each.exists())
    if peak > (free := shutil.disk_usage(existing).free):
        op = culprit.ops[-1]
        raise OSError(
            errno.ENOSPC,
            f"This job needs {memory_repr(peak)} in work_dir, and {existing} has "
            f"{memory_repr(free)} free. The peak is at {op.label}"
            + (f", built at {op.line}" if op.line else "")
            + ". Name a work_dir on a larger disk or an object store, work on a part of the array "
            "at a time, or write a large result with to_zarr in place of compute",
        )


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
    """Raise an error for a step that is too large, and say what would fit."""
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


# The `allowed_mem` of a Spec that was given none.


_ON_A_CLUSTER = 2_000_000_000
# With many cores and little memory, fewer tasks run at once so that each has at least this much.
_LEAST_FOR_DATA = 100_000_000


def is_default(spec: Spec) -> bool:
    return getattr(spec, "_has_default_memory", False)


def default_workers(spec: Spec) -> int:
    return max(1, min(core_count(), _for_all_workers() // (spec.reserved_mem + _LEAST_FOR_DATA)))


def assign_default_memory(spec: Spec, workers: int | None) -> None:
    """Give a new Spec its share. `workers` share this machine, or it is None for a cluster."""
    share = _share(workers)
    if share <= spec.reserved_mem:
        raise ValueError(
            f"reserved_mem ({memory_repr(spec.reserved_mem)}) leaves nothing of the default "
            f"allowed_mem ({memory_repr(share)}), which includes it: give a larger allowed_mem"
        )
    spec._allowed_mem = share
    spec._has_default_memory = True  # type: ignore[attr-defined]


def with_refitted_memory(spec: Spec, workers: int | None, steps: Iterable[Step]) -> Spec:
    """The Spec for one computation, as `compute` may name more workers, or a cluster.

    The plan's chunks are already chosen, so the share never falls below what its tasks need.
    """
    if not is_default(spec) or (share := _share(workers)) >= spec.allowed_mem:
        return spec
    needed = spec.reserved_mem + max((step.task_bytes for step in steps), default=0)
    smaller = copy.copy(spec)
    smaller._allowed_mem = min(spec.allowed_mem, max(share, needed))
    return smaller


def _share(workers: int | None) -> int:
    return _ON_A_CLUSTER if workers is None else _for_all_workers() // workers


def _for_all_workers() -> int:
    return usable_memory() // 2
