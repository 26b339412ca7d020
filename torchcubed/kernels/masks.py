"""Booleans enter and leave a CPU kernel as bytes.

Inductor's C++ loads and stores a mask one element at a time, which takes up to forty times as long.
"""

from collections.abc import Sequence

import torch

from torchcubed.kernels.program import Program, Runner


def stored_as(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype == torch.bool else dtype


def on_bytes(function: Runner, dtypes: Sequence[torch.dtype]) -> Runner:
    """What the compiler traces in place of a function whose inputs have these dtypes."""

    def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pairs = zip(inputs, dtypes, strict=True)
        results = function([x.float() != 0 if dtype == torch.bool else x for x, dtype in pairs])
        return [y.int().to(torch.uint8) if y.dtype == torch.bool else y for y in results]

    return run


def on_booleans(kernel: Runner, program: Program) -> Runner:
    """Wrap a kernel that was built from `on_bytes`, so that it takes and returns booleans."""
    are_masks = [program.instructions[slot].dtype == bool for slot in program.outputs]

    def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = kernel([x.view(torch.uint8) if x.dtype == torch.bool else x for x in inputs])
        pairs = zip(results, are_masks, strict=True)
        return [y.view(torch.bool) if is_mask else y for y, is_mask in pairs]

    return run
