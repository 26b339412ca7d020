"""Choosing between eager evaluation and a compiled kernel."""

import torch

from torchcubed._task import note_mode
from torchcubed.kernels.program import Call
from torchcubed.kernels.tiles import run_tiled


def run_call(call: Call) -> list[torch.Tensor]:
    note_mode("eager")
    return run_tiled(call)
