"""The user's own frame among those of the libraries, and the names that it uses."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from cubed.core.array import CoreArray

_LIBRARIES = {"cubed", "cubed_xarray", "flox", "numpy", "torchcubed", "xarray"}
_LIBRARIES |= {"contextlib", "copy", "functools", "opt_einsum", "scipy", "toolz", "torch"}


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def is_users(frame: FrameType) -> bool:
    module = module_of(frame)
    return module.partition(".")[0] not in _LIBRARIES or module.startswith("cubed.tests")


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


def array_names(frame: FrameType) -> dict[str, str]:
    """The user's names for arrays. Of a notebook's variables, only the cell's own are looked at."""
    code, variables = frame.f_code, frame.f_locals
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    names = (*code.co_varnames, *code.co_cellvars) if is_function else code.co_names
    used = {name: variables[name] for name in names if name in variables}
    # Before Python 3.13 the frame keeps this copy of its variables, and so arrays that it deletes.
    # The three references are the frame's, ours and the argument: any more are the user's.
    is_copy = is_function and type(variables) is dict
    if is_copy and sys.getrefcount(variables) == 3 and sys.gettrace() is None:
        for name in used:
            del variables[name]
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
