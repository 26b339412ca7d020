"""Choosing the device of a task, and taking turns at it."""

import getpass
import hashlib
import multiprocessing
import os
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from torchcubed.chunks.resident import ResidentTable
from torchcubed.compat.internals import memory_repr
from torchcubed.devices.driver import CPU
from torchcubed.devices.names import resolve_devices
from torchcubed.devices.registry import driver
from torchcubed.plan.grid import Coords
from torchcubed.plan.steps import Step


def choose_device(
    step: Step, coords: Coords, devices: tuple[torch.device, ...], table: ResidentTable
) -> torch.device:
    """Where most of the task's input already is, or else the next device in turn."""
    if step.only_copies and devices != (CPU,):
        away = [table.locate(*key).keys().isdisjoint(devices) for key in step.reads(coords)]
        if 2 * sum(away) > len(away):  # most of its input is in storage or on the host
            return CPU
    if len(devices) == 1:
        return devices[0]
    present: Counter[torch.device] = Counter()
    for name, source_coords in step.reads(coords):
        # A chunk that every task reads, such as a mean, would draw them all to one device.
        if step.variables[name].grid.size >= step.num_tasks:
            found = table.locate(name, source_coords)
            present.update({device: found[device] for device in devices if device in found})
    if present:
        return present.most_common(1)[0][0]
    position = 0
    for index, along in zip(coords, step.tasks, strict=True):
        position = position * len(along) + along.index(index)
    return devices[position % len(devices)]


def usable_devices(
    names: tuple[str, ...], devices: tuple[torch.device, ...], needed: int = 0
) -> tuple[torch.device, ...]:
    """`"auto"` passes over a device that cannot compute, or lacks `needed` bytes, and warns."""
    if names != ("auto",) or devices == (CPU,):
        return devices
    problems = {device: _problem(device, needed) for device in devices}
    usable = tuple(device for device in devices if not problems[device]) or (CPU,)
    for device in filter(problems.get, devices):
        warnings.warn(
            f"device='auto' leaves out {device} and computes on {', '.join(map(str, usable))}: "
            f"{problems[device]}",
            RuntimeWarning,
            stacklevel=1,
        )
    return usable


def _problem(device: torch.device, needed: int) -> str | None:
    kind = driver(device.type)
    if defect := kind.defect(device):
        return defect
    if needed and (free := kind.memory(device)) is not None and free < needed:
        return f"a task needs {memory_repr(needed)}, and it has {memory_repr(max(free, 0))} free"
    return None


def share_of_process(devices: tuple[torch.device, ...], processes: int) -> tuple[torch.device, ...]:
    """This worker process's devices, so that each process need not set up every one."""
    number = multiprocessing.current_process().name.rpartition("-")[2]
    if not number.isdigit():
        return devices
    shares = min(processes, len(devices))
    return devices[int(number) % shares :: shares]


def check_start_method(use_processes: object, steps: Iterable[Step]) -> None:
    """A forked worker inherits a device's runtime without its threads, and fails or hangs."""
    if use_processes != "fork":
        return
    for names in {step.devices for step in steps}:
        kinds = [name.partition(":")[0] for name in names]
        for kind in [resolve_devices(names)[0].type] if kinds == ["auto"] else kinds:
            if not driver(kind).survives_fork:
                raise ValueError(
                    f"{kind} devices cannot be used in forked workers: leave out "
                    "use_processes='fork', so that they are spawned, or choose device='cpu'"
                )


# Taking turns at a device with the other worker processes of this machine.


_SECONDS_BETWEEN_TRIES = 0.005


@contextmanager
def slot_on(device: torch.device, slots: int) -> Iterator[None]:
    """Hold one of so many locks on a device. The system frees that of a process that dies."""
    # A cluster may show each worker another GPU as its first.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    index = device.index or 0
    place = f"{device.type}:{(visible[index] if index < len(visible) else '') or index}"
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    folder = Path(tempfile.gettempdir(), f"torchcubed-devices-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    stem = hashlib.sha256(place.encode()).hexdigest()[:16]
    lock = _first_free([FileLock(folder / f"{stem}-{number}") for number in range(slots)])
    try:
        yield
    finally:
        try:
            driver(device.type).free_cached_memory()
        finally:
            lock.release()


def _first_free(locks: list[FileLock]) -> FileLock:
    while True:
        for lock in locks:
            try:
                lock.acquire(blocking=False)
            except Timeout:
                continue
            return lock
        time.sleep(_SECONDS_BETWEEN_TRIES)
