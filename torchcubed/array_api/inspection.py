"""The inspection API."""

from typing import Any

import numpy as np

from torchcubed.array_api import data_types
from torchcubed.array_api.operands import DType, target_device
from torchcubed.devices.dtypes import TORCH_DTYPES
from torchcubed.devices.names import Device, present_devices
from torchcubed.devices.registry import driver


class NamespaceInfo:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        return Device(target_device(None))

    def devices(self) -> tuple[Device, ...]:
        return tuple(map(Device, present_devices()))

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        """The same everywhere: what a device cannot hold is computed on the CPU."""
        target_device(device)
        return {
            "real floating": np.dtype("float64"),
            "complex floating": np.dtype("complex128"),
            "integral": np.dtype("int64"),
            "indexing": np.dtype("int64"),
        }

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes that the device holds."""
        holds = driver(target_device(device).type).holds
        return {
            dtype.name: dtype
            for dtype in TORCH_DTYPES
            if dtype not in (data_types.float16, data_types.bfloat16)
            and holds(dtype)
            and (kind is None or data_types.isdtype(dtype, kind))
        }


def __array_namespace_info__() -> NamespaceInfo:
    return NamespaceInfo()
