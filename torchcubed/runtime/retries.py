"""The one policy for trying again. Every task is idempotent, so any part of one may be repeated."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Retries:
    """Tries work up to `tries` times.

    Calls may nest, as a write does inside its task. An error that has used up the inner call's
    tries is not tried again by the outer one.
    """

    def __init__(self, tries: int) -> None:
        self.tries = tries
        self._final: list[Exception] = []

    def run(self, attempt: Callable[[], T]) -> T:
        for _ in range(self.tries - 1):
            try:
                return attempt()
            except Exception as error:
                if not self.allow(error):
                    raise
        try:  # outside the handler, so that the traceback is that of one try
            return attempt()
        except Exception as error:
            self._final.append(error)
            raise

    def allow(self, error: Exception) -> bool:
        """Whether the work that raised `error` may be tried again."""
        return self.tries > 1 and not any(error is each for each in self._final)

    def forget(self) -> None:
        """Let go of the errors, whose tracebacks keep chunks alive."""
        self._final.clear()
