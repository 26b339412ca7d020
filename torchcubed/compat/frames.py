"""The user's own frame among those of the libraries, and the names that it uses."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType, SimpleNamespace
from typing import Any

from cubed.utils import extract_array_names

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
    used: Any = SimpleNamespace(f_locals={n: variables[n] for n in names if n in variables})
    # Before Python 3.13 the frame keeps this copy of its variables, and so arrays that it deletes.
    # The three references are the frame's, ours and the argument: any more are the user's.
    is_copy = is_function and type(variables) is dict
    if is_copy and sys.getrefcount(variables) == 3 and sys.gettrace() is None:
        for name in used.f_locals:
            del variables[name]
    return extract_array_names(used)
