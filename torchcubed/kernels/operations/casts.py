"""Conversions between dtypes."""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcubed.devices.dtypes import STORAGE_DTYPES
from torchcubed.kernels.node import Operation
from torchcubed.kernels.operations import floats, integers
from torchcubed.kernels.operations.families import families


@cache
def cast_operation(source: np.dtype[Any], target: np.dtype[Any]) -> Operation:
    cast = partial(_cast, source=families(source), target=families(target), dtype=target)
    traced = None if "c" in (source.kind, target.kind) else partial(cast, traced=True)
    widens = target.kind in "if" and target.itemsize >= 4 and np.can_cast(source, target)
    narrows = (source, target) == (np.float64, np.float32)
    into: Any = _copy if narrows or widens else None
    if into and "unsigned" in families(source):
        into = partial(_copy_unsigned, source)
    return Operation(f"astype[{source}->{target}]", partial(cast, traced=False), traced, into=into)


def _copy(x: Tensor, out: Tensor) -> None:
    out.copy_(x.view(torch.uint8) if x.dtype == torch.bool else x)  # bytes are vectorised


def _copy_unsigned(dtype: np.dtype[Any], x: Tensor, out: Tensor) -> None:
    np.copyto(out.numpy(), x.numpy().view(dtype))


def _cast(
    x: Tensor, source: tuple[str, ...], target: tuple[str, ...], dtype: np.dtype[Any], traced: bool
) -> Tensor:
    held = STORAGE_DTYPES[dtype]
    if "bool" in target:
        return x != 0
    if "complex" in source and "complex" not in target:
        x = x.real
    if "unsigned" in source:
        if x.dtype == torch.int64 and "integer" not in target:
            x = _from_uint64(x, torch.promote_types(held.to_real(), torch.float32))
        elif x.itemsize < 4:
            x = integers.as_int32(x, is_unsigned=True)
        else:
            x = integers.zero_extend(x)
    if "half" in target:
        return floats.narrow(x if x.dtype == torch.float64 else x.float(), held, traced=traced)
    if x.is_floating_point() and "integer" in target:
        if dtype == np.uint64:
            return _to_uint64(x.float() if "half" in source else x)
        if dtype.kind == "u" or dtype.itemsize < 4:
            x = x.to(torch.int64 if dtype.itemsize == 4 else torch.int32)
    return x.to(held)


def _from_uint64(x: Tensor, dtype: torch.dtype) -> Tensor:
    # Keeping the lowest bit makes the halved value round as the whole one would.
    return torch.where(x < 0, (integers.halve_unsigned(x) | (x & 1)).to(dtype) * 2, x.to(dtype))


def _to_uint64(x: Tensor) -> Tensor:
    return torch.where(x >= 2.0**63, x - 2.0**64, x).to(torch.int64)
