"""What Cubed's modules call `nxp`: torchcubed inside one of its tasks, and otherwise as before."""

import importlib
import sys
from types import ModuleType
from typing import Any

from cubed.core import ops

from torchcubed import array_api
from torchcubed._task import current_task
from torchcubed.array_api.creation import array
from torchcubed.devices.names import Device

_INSIDE = {name: getattr(array_api, name) for name in array_api.__all__} | {"array": array}


def is_installed() -> bool:
    return isinstance(ops.nxp, TaskNamespace)


def install() -> None:
    outside = ops.nxp
    namespace = TaskNamespace(outside)
    for name, module in list(sys.modules.items()):
        if name.startswith("cubed.") and getattr(module, "nxp", None) is outside:
            module.nxp = namespace  # type: ignore[attr-defined]


class TaskNamespace:
    def __init__(self, outside: ModuleType) -> None:
        self._outside = outside

    def __getattr__(self, name: str) -> Any:
        if current_task() is not None and name in _INSIDE:
            return _INSIDE[name]
        return getattr(self._outside, name)

    def __array_namespace_info__(self) -> Any:
        return _Info(self.__getattr__("__array_namespace_info__")())

    def __reduce__(self) -> tuple[Any, ...]:
        # Cubed's closures are pickled with their globals. A plain job must not need torchcubed.
        return getattr, (importlib.import_module("cubed.core.ops"), "nxp")


class _Info:
    """While it plans, Cubed asks NumPy about the dtypes on an array's device."""

    def __init__(self, info: Any) -> None:
        self._info = info

    def __getattr__(self, name: str) -> Any:
        return getattr(self._info, name)

    def default_dtypes(self, *, device: Any = None) -> Any:
        return self._info.default_dtypes(device=None if isinstance(device, Device) else device)

    def dtypes(self, *, device: Any = None, kind: Any = None) -> Any:
        return self._info.dtypes(device=None if isinstance(device, Device) else device, kind=kind)
