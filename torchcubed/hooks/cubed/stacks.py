"""What an operation records of the calls that made it.

Cubed scans the variables of the last ten frames. That is slow, and under xarray none is the user's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from types import FrameType

from cubed.utils import StackSummary

from torchcubed.compat.frames import array_names, copies_variables, is_users, module_of, outwards
from torchcubed.hooks import replacing

_is_brief = ContextVar("is_brief", default=False)
# Cubed wants one of its own frames in every summary, even where torchcubed built the operation.
_NO_FUNCTION = StackSummary("", 0, "_new", "cubed.core.plan", {})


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
    frames = islice((each for each in outwards(frame) if not _is_hook(each)), limit)
    found = [original(each, 1)[0] for each in frames][::-1]
    return found if any(each.is_cubed() for each in found) else _brief(frame)


def _is_hook(frame: FrameType) -> bool:
    return replacing.is_forwarding(frame) or module_of(frame).startswith("torchcubed.hooks.")


def _brief(innermost: FrameType | None) -> list[StackSummary]:
    found = []
    cubeds = None
    for frame in outwards(innermost):
        if is_users(frame):
            found.append(_summary(frame, {} if copies_variables(frame) else array_names(frame)))
            break
        if module_of(frame).startswith(("cubed.", "cubed_xarray.")):
            cubeds = frame
    return [*found, _summary(cubeds, {}) if cubeds else _NO_FUNCTION]


def _summary(frame: FrameType, names: dict[str, str]) -> StackSummary:
    code = frame.f_code
    return StackSummary(code.co_filename, frame.f_lineno, code.co_name, module_of(frame), names)
