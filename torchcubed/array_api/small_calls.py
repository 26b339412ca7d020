"""Noticing a function whose calls are too many and too small to be worth recording.

The same watch notices one that asks NumPy to raise on floating-point errors, which torch can't.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

# NumPy works through about this many elements in the time that recording one call takes.
_BREAK_EVEN = 1 << 15
_MOST_SMALL_CALLS = 1000
# A write to a slice evaluates what is pending, so a loop of them has nothing to gain from fusing.
# Each counts as this many calls, which stops such a loop after about twenty rounds.
CALLS_OF_A_WRITE = 50
_SMALL_CALLS = "it makes thousands of small calls, which NumPy does faster, so it ran on NumPy"
_ERRSTATE = "it traps floating-point errors with np.errstate, so it ran on NumPy"


class WantsNumPy(BaseException):
    """Unwinds a user's function, past its own handlers. Its text is the reason."""


class Tally:
    """The time that recording has lost against NumPy, in calls. A large call wins some back."""

    def __init__(self, *, counts: bool) -> None:
        self._lost, self._most = 0.0, _MOST_SMALL_CALLS if counts else math.inf
        self._errors = np.geterr()
        self.reason: str | None = None  # for which it has interrupted the function

    def add(self, shape: tuple[int, ...], calls: int = 1) -> None:
        self._lost += calls - math.prod(shape) / _BREAK_EVEN
        if self.reason is None and (self._lost > self._most or self._traps()):
            self.reason = _SMALL_CALLS if self._lost > self._most else _ERRSTATE
            raise WantsNumPy(self.reason)

    def _traps(self) -> bool:
        if (errors := np.geterr()) == self._errors:
            return False
        return any(how in ("raise", "call") for _, how in errors.items() - self._errors.items())


CALL_TALLY: ContextVar[Tally | None] = ContextVar("torchcubed_call_tally", default=None)


@contextmanager
def tallied(tally: Tally | None) -> Iterator[None]:
    """Count each new array meanwhile, or with None count nothing."""
    token = CALL_TALLY.set(tally)
    try:
        yield
    finally:
        CALL_TALLY.reset(token)
    if tally and tally.reason:  # the function swallowed it, so its result may be wrong
        raise WantsNumPy(tally.reason)
