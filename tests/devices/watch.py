"""Checks each task that runs on a device, for what no value would show."""

import re
from contextlib import contextmanager
from unittest import mock

import numpy as np

from torchcubed._task import current_task
from torchcubed.chunks import values
from torchcubed.devices.registry import driver
from torchcubed.runtime.task.evaluation import Evaluation

# To refuse bad input, such as an index that is out of range, a task reads a verdict.
_ONE_NUMBER = 16


def is_a_lack(reason, device):
    """Whether a fallback is for something that this type of device is known to lack."""
    kind = device.partition(":")[0]
    if match := re.match(rf"{kind} devices lack (\w+), ", reason):
        return not driver(kind).holds(np.dtype(match[1]))
    if reason.startswith("lazy labels decide shapes"):
        return kind != "cpu"
    return kind == "xla" and reason.startswith("xla devices ")


@contextmanager
def watching(device):
    """Fails if a task that should be on `device` leaves it, unless that task reports a fallback."""
    kind, outputs, faults = device.partition(":")[0], Evaluation.outputs, []

    def watched(evaluation, coords):
        task, step = current_task(), evaluation._step
        before = len(task.log.transfers) if task else 0
        results = outputs(evaluation, coords)
        wanted = any(name.startswith(kind) for name in step.ops[-1].devices)
        if task is None or not wanted or step.only_copies or task.log.fallbacks:
            return results
        labels = ", ".join(op.label for op in step.ops)
        places = {task.device, *(node.device for node in values.nodes_of(results))}
        if {place.type for place in places} != {kind}:
            faults.append(f"{labels}: computed on {places}")
        copies = task.log.transfers[before:]
        if down := [each for each in copies if each.target == "cpu" and each.nbytes > _ONE_NUMBER]:
            faults.append(f"{labels}: in the middle of the step, {down[0]}")
        return results

    with mock.patch.object(Evaluation, "outputs", watched):
        yield
    assert not faults, "\n".join(dict.fromkeys(faults))
