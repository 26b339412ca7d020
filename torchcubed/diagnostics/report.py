"""What a computation did."""

import threading
import time
from collections import Counter
from typing import TYPE_CHECKING, Any, Self

from torchcubed._task import Chunk, Compilation, Fallback, Transfer
from torchcubed.compat.internals import Callback, ComputeStartEvent, TaskEndEvent
from torchcubed.diagnostics import summary
from torchcubed.diagnostics.description import ArrayFacts, arrays_ahead
from torchcubed.diagnostics.naming import Names
from torchcubed.diagnostics.pages import report_page
from torchcubed.diagnostics.progress import Progress, every
from torchcubed.diagnostics.timeline import Timeline
from torchcubed.runtime.execution import log_of, start_of

if TYPE_CHECKING:
    from torchcubed.diagnostics.live import Display

# Computations in several threads may share a report. A lock of its own would stop it pickling.
_LOCK = threading.Lock()
_SECONDS_BETWEEN_SAMPLES = 0.02


class Report(Callback):
    """Records where and how each chunk was computed, on any executor.

    >>> with torchcubed.Report() as report:
    ...     y = (cubed.arange(4, chunks=2, spec=spec) * 2).compute()
    >>> print(report)
    torchcubed report...

    It can also be passed in `callbacks=[...]`, and adds up all the computations that it sees.

    Args:
        live: Show progress while the job runs: in a notebook, or else on standard error.

    Attributes:
        chunks: One record for each chunk produced: `array`, `coords`, `device` and `mode`.
        transfers: One for each copy between devices: `source`, `target` and `nbytes`.
        compilations: One for each kernel built or loaded: `seconds` and `cached`.
    """

    def __init__(self, live: bool = False) -> None:
        self.chunks: list[Chunk] = []
        self.transfers: list[Transfer] = []
        self.compilations: list[Compilation] = []
        self._fallbacks: Counter[tuple[str, str]] = Counter()
        self._arrays: dict[str, ArrayFacts] = {}
        self._runs: list[Progress] = []
        self._timeline = Timeline()
        self._display: Display | None = None
        if live:
            from torchcubed.diagnostics import live as showing  # rich takes a while to import

            self._display = showing.Display()

    def __enter__(self) -> Self:
        if self._display:
            self._display.hold()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._display:
            self._display.release()
        super().__exit__(*error)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_display": None}

    @property
    def fallbacks(self) -> list[Fallback]:
        """Operations that left their device or torch, the most frequent first."""
        with _LOCK:
            return [Fallback(*cause, count) for cause, count in self._fallbacks.most_common()]

    def on_compute_start(self, event: ComputeStartEvent) -> None:
        started = start_of(event)
        if started is None or not started.steps or self._has_seen(event):
            return
        names = Names(started.schedule)
        run = Progress(started, names)
        started.callbacks.append(run)
        with _LOCK:
            self._arrays.update(arrays_ahead(started.schedule, names))
            self._runs.append(run)
            self._timeline.resume(time.time())
        if self._display:
            self._display.show(run, started.ending)
        started.ending.callback(setattr, run, "has_ended", True)
        started.ending.enter_context(every(_SECONDS_BETWEEN_SAMPLES, run.tick))

    def on_task_end(self, event: TaskEndEvent) -> None:
        log = log_of(event)
        if log is None or self._has_seen(event):
            return
        with _LOCK:
            self.chunks += log.chunks
            self.transfers += log.transfers
            self.compilations += log.compilations
            self._fallbacks.update(log.fallbacks)
            self._timeline.add(log.spans, time.time())

    def _has_seen(self, event: Any) -> bool:
        """Cubed calls a report twice if it is both entered and passed as a callback."""
        seen = vars(event).setdefault("_seen_by", set())
        was_seen = id(self) in seen
        seen.add(id(self))
        return was_seen

    def __repr__(self) -> str:
        lines = [summary.headline(self.chunks, self._timeline)]
        if self.chunks:
            rows = {label: [text] for label, text in self._facts().items()} | {
                "worker time": [summary.of_time(self._timeline)],
                "steps": summary.of_steps(self._runs),
                "fallbacks": summary.of_fallbacks(self.fallbacks),
            }
            for label, texts in rows.items():
                lines += [f"  {'' if n else label:13}{text}" for n, text in enumerate(texts)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        chunks = list(self.chunks)  # a computation may still be adding to them
        headline = summary.headline(chunks, self._timeline)
        return report_page(
            headline,
            self._facts(),
            chunks,
            self._arrays,
            self._runs,
            self._timeline,
            self.fallbacks,
        )

    def _facts(self) -> dict[str, str]:
        return {
            "modes": summary.of_modes(self.chunks),
            "devices": summary.of_devices(self.chunks),
            "kernels": summary.of_compilations(self.compilations),
            "transfers": summary.of_transfers(self.transfers),
            "peak memory": summary.of_memory(self._runs),
        }
