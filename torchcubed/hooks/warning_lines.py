"""The warnings of xarray and Cubed name the line that they would name without the hooks.

A library aims a warning at its caller by counting frames, and each hook adds two. The warning
would then name the hook: filters by module would miss it, and Python would show it only once.
"""

import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from torchcubed.hooks.declaring import hook
from torchcubed.hooks.replacing import is_forwarding, when_imported


def install() -> None:
    for library in ("cubed", "xarray"):
        when_imported(library, _count_past_hooks)
    hook("xarray.core.utils:emit_user_level_warning", "message, category")(_warn_outside_xarray)


def _count_past_hooks(library: ModuleType) -> None:
    """Only this library's modules get another `warn`. Python's own stays as it is."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{library.__name__}.") and module is not None:
            names = vars(module)
            if names.get("warnings") is warnings:
                names["warnings"] = _WARNINGS
            if names.get("warn") is warnings.warn:
                names["warn"] = _WARNINGS.warn


class _Warnings:
    """The module `warnings`, but `stacklevel` does not count torchcubed's frames."""

    def __getattr__(self, name: str) -> Any:
        return getattr(warnings, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return __import__, ("warnings",)  # a worker of Dask's need not have torchcubed

    def warn(
        self, message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **options: Any
    ) -> None:
        level, frame = 2, sys._getframe(1)
        while frame.f_back and (stacklevel > 1 or _is_ours(frame)):
            stacklevel -= not _is_ours(frame)
            level, frame = level + 1, frame.f_back
        warnings.warn(message, category, level + max(stacklevel - 1, 0), *args, **options)


_WARNINGS = _Warnings()


def _warn_outside_xarray(original: Callable[..., None], message: Any, category: Any = None) -> None:
    """xarray names the first frame that is neither its own nor Python's, which may be a hook's."""
    level, frame = 1, sys._getframe()
    while frame.f_back and (_is_ours(frame) or _is_xarrays_or_pythons(frame.f_code.co_filename)):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def _is_ours(frame: FrameType) -> bool:
    return is_forwarding(frame) or str(frame.f_globals.get("__name__")).startswith("torchcubed.")


def _is_xarrays_or_pythons(file: str) -> bool:
    xarray = sys.modules["xarray"].__path__[0]
    if file.startswith(xarray):
        return not file.startswith(os.path.join(xarray, "tests"))
    is_installed = "site-packages" in file or "dist-packages" in file
    return file.startswith(os.path.dirname(os.__file__)) and not is_installed
