"""Extremes as NumPy has them, for devices whose maximum and minimum may pass over a NaN."""

import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class PropagatingNaN(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        extremes = (torch.maximum, torch.minimum, torch.amax, torch.amin, torch.max, torch.min)
        if func not in extremes or not args[0].is_floating_point():
            return result
        if func in (torch.maximum, torch.minimum):
            return torch.where(args[0].isnan() | args[1].isnan(), math.nan, result)
        any_of = torch.amax if func in (torch.amax, torch.amin) else torch.max
        nans = any_of(args[0].isnan().to(torch.int32), *args[1:], **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            return torch.where(nans > 0, math.nan, result)
        found = nans[0] > 0  # along an axis, each gives values and their first positions
        return torch.where(found, math.nan, result[0]), torch.where(found, nans[1], result[1])
