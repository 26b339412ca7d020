"""Choosing the device of a task."""

import multiprocessing
from collections import Counter

import torch

from torchcubed.backend.grid import Coords
from torchcubed.backend.steps import Step
from torchcubed.chunks.resident import ResidentTable


def choose_device(
    step: Step, coords: Coords, devices: tuple[torch.device, ...], table: ResidentTable
) -> torch.device:
    """Where most of the task's input already is, or else the next device in turn."""
    if len(devices) == 1:
        return devices[0]
    present: Counter[torch.device] = Counter()
    for name, source_coords in step.reads(coords):
        found = table.locate(name, source_coords)
        # A chunk that every task reads, such as a mean, would draw them all to one device.
        if found and found[0] in devices and step.variables[name].grid.size >= step.num_tasks:
            present[found[0]] += found[1]
    if present:
        return present.most_common(1)[0][0]
    position = 0
    for index, count in zip(coords, step.grid_of(step.outputs[0]).counts, strict=True):
        position = position * count + index
    return devices[position % len(devices)]


def share_of_process(devices: tuple[torch.device, ...], processes: int) -> tuple[torch.device, ...]:
    """This worker process's devices, so that each process need not set up every one."""
    number = multiprocessing.current_process().name.rpartition("-")[2]
    if not number.isdigit():
        return devices
    shares = min(processes, len(devices))
    return devices[int(number) % shares :: shares]
