"""What a computation did."""

from collections import Counter

from cubed.runtime.types import Callback, TaskEndEvent

from torchcubed._task import Chunk, Compilation, Fallback, Span, Transfer
from torchcubed.backend.execution import log_of


class Report(Callback):
    """Records where and how each chunk was computed, on any executor.

    >>> with torchcubed.Report() as report:
    ...     y.compute()
    >>> print(report)
    """

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.transfers: list[Transfer] = []
        self.compilations: list[Compilation] = []
        self._fallbacks: Counter[tuple[str, str]] = Counter()
        self._spans: list[Span] = []

    @property
    def fallbacks(self) -> list[Fallback]:
        return [Fallback(*cause, count) for cause, count in self._fallbacks.items()]

    def on_task_end(self, event: TaskEndEvent) -> None:
        if log := log_of(event):
            self.chunks += log.chunks
            self.transfers += log.transfers
            self.compilations += log.compilations
            self._fallbacks.update(log.fallbacks)
            self._spans += log.spans
