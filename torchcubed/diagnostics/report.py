"""What a computation did."""

import threading
import time
from collections import Counter

from cubed.runtime.types import Callback, ComputeStartEvent, TaskEndEvent

from torchcubed._task import Chunk, Compilation, Fallback, Transfer
from torchcubed.diagnostics import summary
from torchcubed.diagnostics.description import ArrayFacts, arrays_ahead
from torchcubed.diagnostics.pages import report_page
from torchcubed.diagnostics.timeline import Timeline
from torchcubed.runtime.execution import log_of

# Computations in several threads may share a report. A lock of its own would stop it pickling.
_LOCK = threading.Lock()


class Report(Callback):
    """Records where and how each chunk was computed, on any executor.

    >>> with torchcubed.Report() as report:
    ...     y = (cubed.arange(4, chunks=2, spec=spec) * 2).compute()
    >>> print(report)
    torchcubed report...

    It can also be passed in `callbacks=[...]`, and adds up all the computations that it sees.

    Attributes:
        chunks: One record for each chunk produced: `array`, `coords`, `device` and `mode`.
        transfers: One for each copy between devices: `source`, `target` and `nbytes`.
        compilations: One for each kernel built or loaded: `seconds` and `cached`.
    """

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.transfers: list[Transfer] = []
        self.compilations: list[Compilation] = []
        self._fallbacks: Counter[tuple[str, str]] = Counter()
        self._arrays: dict[str, ArrayFacts] = {}
        self._timeline = Timeline()

    @property
    def fallbacks(self) -> list[Fallback]:
        """Operations that left their device or torch, the most frequent first."""
        with _LOCK:
            return [Fallback(*cause, count) for cause, count in self._fallbacks.most_common()]

    def on_compute_start(self, event: ComputeStartEvent) -> None:
        if arrays := arrays_ahead(event):
            with _LOCK:
                self._arrays.update(arrays)
                self._timeline.resume(time.time())

    def on_task_end(self, event: TaskEndEvent) -> None:
        log = log_of(event)
        # Cubed calls a report twice if it is both entered and passed as a callback.
        if log is None or id(self) in (seen := vars(event).setdefault("_seen_by", set())):
            return
        seen.add(id(self))
        with _LOCK:
            self.chunks += log.chunks
            self.transfers += log.transfers
            self.compilations += log.compilations
            self._fallbacks.update(log.fallbacks)
            self._timeline.add(log.spans, time.time())

    def __repr__(self) -> str:
        lines = [summary.headline(self.chunks, self._timeline)]
        if self.chunks:
            top, *rest = summary.of_fallbacks(self.fallbacks)
            rows = [
                *self._facts().items(),
                ("worker time", summary.of_time(self._timeline)),
                ("fallbacks", top),
                *(("", line) for line in rest),
            ]
            lines += [f"  {label:13}{text}" for label, text in rows]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        chunks = list(self.chunks)  # a computation may still be adding to them
        headline = summary.headline(chunks, self._timeline)
        return report_page(
            headline, self._facts(), chunks, self._arrays, self._timeline, self.fallbacks
        )

    def _facts(self) -> dict[str, str]:
        return {
            "modes": summary.of_modes(self.chunks),
            "devices": summary.of_devices(self.chunks),
            "kernels": summary.of_compilations(self.compilations),
            "transfers": summary.of_transfers(self.transfers),
        }
