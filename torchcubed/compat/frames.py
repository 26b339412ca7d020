"""The user's own frame among those of the libraries, and the names that it uses.

These serve reports, warnings and errors. No result or plan may depend on who is calling.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType
from typing import Any

from cubed.core.array import CoreArray

_LIBRARIES = {"cubed", "cubed_xarray", "flox", "numpy", "torchcubed", "xarray"}
_LIBRARIES |= {"contextlib", "copy", "functools", "opt_einsum", "pint", "scipy", "toolz", "torch"}

_LOADING_ON_REQUEST = {"cubed", "cubed_xarray", "dask", "torchcubed", "xarray"}


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def is_users(frame: FrameType) -> bool:
    return is_users_module(frame.f_globals.get("__name__") or "")


@lru_cache(maxsize=1024)
def is_users_module(module: str) -> bool:
    return module.partition(".")[0] not in _LIBRARIES


def users_stacklevel() -> int:
    """The `stacklevel` with which the caller's warning names the user's line."""
    frames = enumerate(outwards(sys._getframe(1)), start=1)
    return next((level for level, frame in frames if is_users(frame)), 1)


def users_call() -> str | None:
    """The outermost library function now running that the user's code names, such as "std".

    None for an operator, or for a function that the library made under another name.
    """
    running: list[str] = []
    for frame in outwards(sys._getframe(1)):
        if is_users(frame):
            return next((name for name in reversed(running) if name in frame.f_code.co_names), None)
        running.append(frame.f_code.co_name)
    return None


def unasked_converter() -> str | None:
    """What is calling `__array__`, unless that is a request for the values, as `np.asarray` is."""
    frame = sys._getframe(2)
    code, module = frame.f_code, module_of(frame)
    if module.partition(".")[0] in _LOADING_ON_REQUEST or module.startswith("numpy.testing"):
        return None
    if dis.opname[code.co_code[frame.f_lasti]].endswith(("_SUBSCR", "BINARY_OP")):
        return "an index into an array in memory"
    return module.partition(".")[0] if "-packages" in code.co_filename else None


def users_array_names() -> dict[str, str]:
    """The names that the user's running code has for arrays, by Cubed's names for them."""
    frame = next(filter(is_users, outwards(sys._getframe())), None)
    return array_names(frame) if frame else {}


def copies_variables(frame: FrameType) -> bool:
    """Whether reading its variables leaves a copy, which keeps an array alive after `del`."""
    return sys.version_info < (3, 13) and _is_function(frame)


def _is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def array_names(frame: FrameType) -> dict[str, str]:
    """The user's names for arrays. Of a notebook's variables, only the cell's own are looked at."""
    code, variables = frame.f_code, frame.f_locals
    names = (*code.co_varnames, *code.co_cellvars) if _is_function(frame) else code.co_names
    used = {name: variables[name] for name in names if name in variables}
    # Through `vars`, because asking a view for its name may add operations to a plan.
    return {
        vars(array)["name"]: label
        for name, value in used.items()
        if not name.startswith("_")  # such as IPython's earlier outputs
        for label, array in _held_by(name, value).items()
        if isinstance(array, CoreArray) and "name" in vars(array)
    }


def _held_by(name: str, value: Any) -> dict[str, Any]:
    kind = type(value).__name__ if type(value).__module__.startswith("xarray.") else None
    if kind == "Dataset":
        return {f"{name}.{key}": each._data for key, each in value.variables.items()}
    return {name: value.variable._data if kind == "DataArray" else value}
