"""One execution of a plan, as the tasks in one process see it."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from torchcubed.chunks.prefetch import Allowance, Background
from torchcubed.devices.cpu import core_count, trim_heap
from torchcubed.devices.driver import CPU
from torchcubed.devices.names import resolve_devices
from torchcubed.plan.steps import Step
from torchcubed.runtime.placement import share_of_process
from torchcubed.runtime.task.exchange import Exchange
from torchcubed.runtime.task.read_ahead import ReadAhead

# Of the host's spare memory: for chunks that are read ahead, and as much for those being written.
_SHARE_IN_FLIGHT = 1 / 3


class Computation:
    """The client's own holds the resident chunks. Pickling gives a worker an empty one."""

    def __init__(
        self,
        workers: int | None,
        exchange: Exchange | None = None,
        device_slots: dict[torch.device, int] | None = None,
        spare_bytes: int = 0,
        write_tries: int = 0,
    ) -> None:
        """A worker may read ahead into `spare_bytes`. With no `write_tries`, tasks await writes."""
        # How many tasks share this machine's cores, or None if the executor has the say.
        self.workers = workers
        self.cores = core_count()
        self.is_shared = exchange is not None  # by all the tasks of the computation
        self.exchange = exchange or Exchange({CPU: spare_bytes})
        self.write_tries = write_tries
        self.background = Background()
        self.reading = Allowance(self.exchange.table, _SHARE_IN_FLIGHT)
        self.writing = Allowance(self.exchange.table, _SHARE_IN_FLIGHT)
        self._spare_bytes = spare_bytes
        self._ahead: dict[str, ReadAhead] = {}
        self._slots = {d: threading.Semaphore(n) for d, n in (device_slots or {}).items()}
        self._devices: dict[tuple[str, ...], tuple[torch.device, ...]] = {}
        self._done: Counter[str] = Counter()
        self._active = 0
        self._ended: set[str] = set()
        self._closed = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Computation, (self.workers, None, None, self._spare_bytes)

    def devices(self, names: tuple[str, ...]) -> tuple[torch.device, ...]:
        if names not in self._devices:
            devices = resolve_devices(names)
            in_pool = self.workers and not self.is_shared
            self._devices[names] = share_of_process(devices, self.workers) if in_pool else devices  # type: ignore[arg-type]
        return self._devices[names]

    def narrow(self, names: tuple[str, ...], chosen: tuple[str, ...]) -> None:
        """Use `chosen` wherever a step asks for `names`."""
        self._devices[names] = resolve_devices(chosen)

    @contextmanager
    def working(self, step: Step, device: torch.device, tasks: int) -> Iterator[None]:
        with self._slots.get(device) or nullcontext():
            with self._lock:
                self._active += 1
            try:
                yield
            finally:
                with self._lock:
                    self._active -= 1
                    self._done[step.name] += tasks

    def read_ahead(self, step: Step) -> ReadAhead:
        with self._lock:
            if step.name not in self._ahead:
                self._ahead[step.name] = ReadAhead(
                    step, self.reading, runs_all_tasks=self.is_shared
                )
            return self._ahead[step.name]

    def threads(self, step: Step) -> int:
        """A task's share of the cores, which grows as the other tasks of its step finish."""
        if self.workers is None:
            return 1
        left = step.num_tasks - self._done[step.name]
        return max(1, self.cores // max(1, self._active, min(self.workers, left)))

    def tasks_ahead(self, step: Step) -> float:
        """How many more of the step's tasks one worker can expect."""
        return (step.num_tasks - self._done[step.name]) / (self.workers or self.cores)

    def wants(self, step: Step) -> bool:
        """False for a task that comes too late: a backup, or one left over after an error."""
        return not self._closed and step.name not in self._ended

    def step_ended(self, step: Step) -> None:
        self._ended.add(step.name)
        self._stop_reading(step.name)
        self.reading.settle()
        self.writing.settle()
        self.exchange.step_ended(step)

    def task_ended(self) -> None:
        trim_heap()
        # Nobody closes a worker's own copy, which may yet serve another task.
        if not self.is_shared:
            self.background.rest()

    def close(self) -> None:
        self._closed = True
        try:
            for name in list(self._ahead):
                self._stop_reading(name)
            self.background.close()
        finally:
            self.exchange.close()

    def _stop_reading(self, step_name: str) -> None:
        if ahead := self._ahead.pop(step_name, None):
            ahead.close()
