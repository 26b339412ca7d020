"""Checks each task that runs on a device, for what no value would show."""

import re
from contextlib import contextmanager
from unittest import mock

import numpy as np

from tests.devices import simulated
from torchcubed._task import current_task
from torchcubed.chunks import values
from torchcubed.devices.mps import MpsDriver
from torchcubed.devices.registry import driver
from torchcubed.devices.xla import XlaDriver
from torchcubed.kernels.tiles import _SMALLEST_TILE, _TEMPORARY_BYTES
from torchcubed.runtime import budget
from torchcubed.runtime.task.evaluation import Evaluation

# To refuse bad input, such as an index that is out of range, a task reads a verdict.
_ONE_NUMBER = 16


def is_a_lack(reason, device):
    """Whether a fallback is for something that this type of device is known to lack."""
    kind = device.partition(":")[0]
    if match := re.match(rf"{kind} devices lack (\w+), ", reason):
        return not driver(kind).holds(np.dtype(match[1]))
    if re.match("lazy (labels|indices) decide shapes", reason):
        return kind != "cpu"
    return isinstance(driver(kind), MpsDriver | XlaDriver) and reason.startswith(f"{kind} devices ")


@contextmanager
def watching(device):
    """Fails if a task runs elsewhere than `device`, or leaves it and reports no fallback."""
    kind, outputs, faults = device.partition(":")[0], Evaluation.outputs, []

    def watched(evaluation, coords):
        task, step = current_task(), evaluation._step
        before = len(task.log.transfers) if task else 0
        results = outputs(evaluation, coords)
        wanted = any(name.startswith(kind) for name in step.ops[-1].devices)
        if task is None or not wanted or step.only_copies:
            return results
        labels = ", ".join(op.label for op in step.ops)
        nodes = [] if task.log.fallbacks else values.nodes_of(results)
        places = {task.device, *(node.device for node in nodes)}
        if {place.type for place in places} != {kind}:
            faults.append(f"{labels}: computed on {places}")
        copies = [] if task.log.fallbacks else task.log.transfers[before:]
        if down := [each for each in copies if each.target == "cpu" and each.nbytes > _ONE_NUMBER]:
            faults.append(f"{labels}: in the middle of the step, {down[0]}")
        return results

    with mock.patch.object(Evaluation, "outputs", watched):
        yield
    assert not faults, "\n".join(dict.fromkeys(faults))


@contextmanager
def metering():
    """Fails if a simulated device ever holds more than a computation was allowed there."""
    meter, allowed, share_device = simulated.Meter(), [], budget.share_device

    def sharing(step, nbytes, workers):  # a mock would keep the step, and its arrays, alive
        allowed.append(nbytes)
        return share_device(step, nbytes, workers)

    with (
        mock.patch.object(simulated.state, "allocated", meter.add),
        mock.patch.object(budget, "share_device", sharing),
    ):
        yield meter
    # A device that shares the host's memory is allowed one task, which in a test may be tiny.
    least = _SMALLEST_TILE * _TEMPORARY_BYTES if allowed and driver("sim").shares_host_memory else 0
    assert meter.peak <= max(least, *allowed or [meter.peak]), (
        f"{meter.peak} of {allowed} were used"
    )
