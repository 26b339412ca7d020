"""Groups of dtypes that share their implementations."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from torchcubed.devices.dtypes import STORAGE_DTYPES, TORCH_DTYPES

Function = Callable[..., torch.Tensor]


def families(dtype: np.dtype[Any]) -> tuple[str, ...]:
    """The families of `dtype`, narrowest first. "unsigned" ones are held in a signed type."""
    held = STORAGE_DTYPES[dtype]
    if held == torch.bool:
        return "bool", "any"
    if held.is_complex:
        return "complex", "any"
    if held.is_floating_point:
        return ("half", "float", "any") if held.itemsize == 2 else ("float", "any")
    return ("integer", "any") if held == TORCH_DTYPES[dtype] else ("unsigned", "integer", "any")


def choose(implementations: Mapping[str, Function], dtype: np.dtype[Any]) -> Function:
    return next(implementations[name] for name in families(dtype) if name in implementations)


def unchanged(x: torch.Tensor) -> torch.Tensor:
    return x
