"""Chunks of Cubed's virtual arrays, which are made rather than read."""

from typing import Any

import numpy as np
import torch

from torchcubed.chunks import values
from torchcubed.compat.internals import VirtualEmptyArray, VirtualFullArray, VirtualOffsetsArray
from torchcubed.devices.dtypes import torch_holds
from torchcubed.kernels import record
from torchcubed.plan.grid import Coords
from torchcubed.plan.steps import Variable


def virtual_chunk(variable: Variable, coords: Coords, device: torch.device) -> Any:
    target = variable.target
    if isinstance(target, VirtualOffsetsArray):
        # Cubed only calls `int` on it, which must not wait for a device.
        offset = 0
        for index, count in zip(coords, variable.grid.counts, strict=True):
            offset = offset * count + index
        return offset
    if isinstance(target, VirtualEmptyArray):
        element = np.zeros((), variable.dtype)
    elif isinstance(target, VirtualFullArray):
        element = np.full((), target.fill_value, variable.dtype)
    else:
        return values.from_host(np.asarray(target[variable.grid.region(coords)]), device)
    if not torch_holds(variable.dtype):
        return np.broadcast_to(element, variable.grid.shape(coords))
    return record.broadcast(record.constant(element.flat[0], device), variable.grid.shape(coords))
