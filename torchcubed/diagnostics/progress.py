"""How far one computation has come: its steps' tasks, times and memory."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from torchcubed.compat.internals import Callback, OperationStartEvent, TaskEndEvent
from torchcubed.diagnostics.description import bytes_read, bytes_written
from torchcubed.diagnostics.naming import Names
from torchcubed.runtime.execution import Started, log_of


@dataclass
class StepProgress:
    title: str
    tasks: int
    nbytes: int  # what it reads or what it writes, whichever is more, uncompressed
    done: int = 0
    started: float | None = None
    seconds: float = 0.0
    peak_bytes: int | None = None

    @property
    def is_running(self) -> bool:
        return self.started is not None and self.done < self.tasks

    @property
    def bytes_done(self) -> float:
        return self.nbytes * self.done / max(self.tasks, 1)

    @property
    def bytes_per_second(self) -> float | None:
        return self.bytes_done / self.seconds if self.done and self.seconds else None

    @property
    def seconds_left(self) -> float | None:
        return self.seconds * (self.tasks - self.done) / self.done if self.done else None


class Progress(Callback):
    """Workers that share this process are measured together, by how much it has grown.

    A worker with a process of its own reports the most that it has ever held.
    """

    def __init__(self, started: Started, names: Names) -> None:
        self.steps = {
            name: StepProgress(
                names.of_step(step),
                step.num_tasks,
                max(sum(bytes_read(step).values()), sum(bytes_written(step).values())),
            )
            for name, step in started.steps.items()
        }
        self.workers_here = started.workers_here
        self.allowed_bytes = started.schedule.spec.allowed_mem * (started.workers_here or 1)
        self.bytes_before = psutil.Process().memory_info().rss
        self.bytes_now: int | None = None
        self.has_ended = False
        self._last_event = time.monotonic()

    @property
    def peak_bytes(self) -> int | None:
        peaks = [step.peak_bytes for step in self.steps.values() if step.peak_bytes is not None]
        return max(peaks, default=None)

    @property
    def seconds_left(self) -> float | None:
        """Steps that have not begun are taken to move bytes as fast as the others have."""
        steps = self.steps.values()
        if not (moved := sum(step.bytes_done for step in steps)):
            return None
        pace = sum(step.seconds for step in steps if step.done) / moved
        return sum(step.seconds_left or 0 if step.done else step.nbytes * pace for step in steps)

    def on_operation_start(self, event: OperationStartEvent) -> None:
        self._last_event = time.monotonic()
        if step := self.steps.get(event.name):
            step.started = self._last_event

    def on_task_end(self, event: TaskEndEvent) -> None:
        now = time.monotonic()
        if (step := self.steps.get(event.name)) and step.done < step.tasks:
            if step.started is None:  # not every executor announces a step
                step.started = self._last_event
            if self.workers_here is None:
                self._hold(log.peak_bytes if (log := log_of(event)) else None, [step])
            elif step.done + event.num_tasks >= step.tasks:
                self.tick()  # a step may be over between two ticks
            step.seconds = now - step.started
            step.done = min(step.done + event.num_tasks, step.tasks)
        self._last_event = now

    def tick(self) -> None:
        """Bring the running steps' times and memory up to date."""
        running = [step for step in self.steps.values() if step.is_running]
        for step in running:
            step.seconds = time.monotonic() - (step.started or 0)
        if self.workers_here is not None:
            self._hold(max(psutil.Process().memory_info().rss - self.bytes_before, 0), running)

    def _hold(self, nbytes: int | None, steps: list[StepProgress]) -> None:
        if nbytes is not None:
            self.bytes_now = nbytes
            for step in steps:
                step.peak_bytes = max(step.peak_bytes or 0, nbytes)


# Calling a function at intervals, while the caller's own thread may be busy with a long task.


@contextmanager
def every(seconds: float, function: Callable[[], None]) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            function()

    thread = threading.Thread(target=repeat, name="torchcubed-report", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
