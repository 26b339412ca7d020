"""What an operation records of the calls that made it.

Cubed scans the variables of the last ten frames. That is slow, and under xarray none is the user's.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from types import FrameType, SimpleNamespace
from typing import Any

from cubed.utils import StackSummary, extract_array_names

from torchcubed.hooks import replacing

_LIBRARIES = {"cubed", "cubed_xarray", "flox", "numpy", "torchcubed", "xarray"}
_LIBRARIES |= {"contextlib", "copy", "functools", "opt_einsum", "scipy", "toolz", "torch"}
_is_brief = ContextVar("is_brief", default=False)


@contextmanager
def briefly() -> Iterator[None]:
    """Inside this, a stack is summarised by the user's frame and the outermost of Cubed's."""
    token = _is_brief.set(True)
    try:
        yield
    finally:
        _is_brief.reset(token)


def summaries(
    original: Callable[..., list[StackSummary]], frame: FrameType | None, limit: int | None = None
) -> list[StackSummary]:
    if _is_brief.get():
        return _brief(frame)
    if limit is None or limit < 0:
        return original(frame, limit)
    # A plain Spec's operations record what they would without torchcubed's hooks in between.
    frames = islice((each for each in _outwards(frame) if not _is_hook(each)), limit)
    found = [original(each, 1)[0] for each in frames][::-1]
    return found if any(each.is_cubed() for each in found) else _brief(frame)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _is_hook(frame: FrameType) -> bool:
    is_forwarding = frame.f_code.co_filename == replacing.replace_function.__code__.co_filename
    return is_forwarding or _module(frame).startswith("torchcubed.hooks.")


def _brief(innermost: FrameType | None) -> list[StackSummary]:
    found = []
    cubeds = None
    for frame in _outwards(innermost):
        module = _module(frame)
        if module.partition(".")[0] not in _LIBRARIES or module.startswith("cubed.tests"):
            found.append(_summary(frame, _array_names(frame)))
            break
        if module.startswith(("cubed.", "cubed_xarray.")):
            cubeds = frame
    assert cubeds is not None
    return [*found, _summary(cubeds, {})]


def _summary(frame: FrameType, names: dict[str, str]) -> StackSummary:
    code = frame.f_code
    return StackSummary(code.co_filename, frame.f_lineno, code.co_name, _module(frame), names)


def _array_names(frame: FrameType) -> dict[str, str]:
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
