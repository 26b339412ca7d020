"""Noticing a function whose calls are too many and too small to be worth recording."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# NumPy works through about this many elements in the time that recording one call takes.
_BREAK_EVEN = 1 << 15
_MOST_SMALL_CALLS = 1000
# A write to a slice evaluates what is pending, so a loop of them has nothing to gain from fusing.
# Each counts as this many calls, which stops such a loop after about twenty rounds.
CALLS_OF_A_WRITE = 50


class TooManySmallCalls(BaseException):
    """Unwinds a user's function, past its own handlers."""


class Tally:
    """The time that recording has lost against NumPy, in calls. A large call wins some back."""

    def __init__(self) -> None:
        self._lost = 0.0
        self.has_interrupted = False

    def add(self, shape: tuple[int, ...], calls: int = 1) -> None:
        self._lost += calls - math.prod(shape) / _BREAK_EVEN
        if self._lost > _MOST_SMALL_CALLS and not self.has_interrupted:
            self.has_interrupted = True
            raise TooManySmallCalls


CALL_TALLY: ContextVar[Tally | None] = ContextVar("torchcubed_call_tally", default=None)


@contextmanager
def tallied(tally: Tally | None) -> Iterator[None]:
    """Count each new array meanwhile, or with None count nothing."""
    token = CALL_TALLY.set(tally)
    try:
        yield
    finally:
        CALL_TALLY.reset(token)
    if tally and tally.has_interrupted:  # the function swallowed it, so its result may be wrong
        raise TooManySmallCalls
