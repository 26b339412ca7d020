"""Every copy between devices goes through here, so that every one is reported."""

import torch

from torchcubed._task import Transfer, current_task, span
from torchcubed.devices.driver import CPU
from torchcubed.devices.registry import driver


def move(tensor: torch.Tensor, target: torch.device) -> torch.Tensor:
    source = tensor.device
    if source == target:
        return tensor
    if source.type != target.type and CPU not in (source, target):
        return move(move(tensor, CPU), target)
    with span("copy"):
        if source == CPU:
            moved = driver(target.type).upload(tensor, target)
        elif target == CPU:
            moved = driver(source.type).download(tensor)
        else:
            moved = driver(source.type).copy_between(tensor, target)
    if task := current_task():
        task.log.transfers.append(Transfer(str(source), str(target), tensor.nbytes))
    return moved
