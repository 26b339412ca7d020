"""One execution of a plan, as the tasks in one process see it."""

import concurrent.futures
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils.data import get_worker_info
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import StorePath

from torchcubed._task import Task
from torchcubed.chunks.prefetch import Allowance, Background
from torchcubed.devices.buffers import HOST_POOL
from torchcubed.devices.cpu import core_count
from torchcubed.devices.driver import CPU
from torchcubed.devices.heap import trim_heap
from torchcubed.devices.names import resolve_devices
from torchcubed.plan.steps import Step
from torchcubed.runtime.budget import Budget, allowed_bytes, heap_slack, share_device
from torchcubed.runtime.placement import share_of_process, slot_on, usable_devices
from torchcubed.runtime.retries import Retries
from torchcubed.runtime.task.exchange import Exchange
from torchcubed.runtime.task.read_ahead import ReadAhead

CREATE_ARRAYS = "create-arrays"  # as Cubed names the operation that comes before all steps
# The share of the host's spare memory for chunks that are read ahead. Writes get as much again.
_SHARE_IN_FLIGHT = 1 / 3


class Unwanted(BaseException):
    """Unwinds a task that nobody waits for, past any handler in a user's function."""


_MOST_IDLE_BYTES = 128 << 20
_in_this_process: "WeakValueDictionary[int, Computation]" = WeakValueDictionary()
_called_off: set[tuple[str, str]] = set()  # the names of a computation and of one of its steps


def call_off(computation: str, steps: Iterable[str]) -> None:
    """Stop these steps on a cluster's worker. Once this returns, their tasks write nothing here."""
    _called_off.update((computation, step) for step in steps)
    for reference in _in_this_process.valuerefs():
        if (each := reference()) is not None and each.name == computation:
            each._await_writes()


class Computation:
    """What the tasks of one execution share in a process: chunks, cores, devices and threads.

    Only the calling process has resident chunks. A worker unpickles a `Computation` with none.
    """

    def __init__(
        self,
        workers: int | None,
        exchange: Exchange | None = None,
        budget: Budget | None = None,
        spare_bytes: int = 0,
        tries: int = 1,
        name: str | None = None,
        notice: Callable[[], StorePath] | None = None,
    ) -> None:
        """A worker in another process may read ahead into `spare_bytes`."""
        self.name = name or uuid.uuid4().hex
        # For workers that nothing else reaches: opens the key that is there once it has failed.
        self.notice = notice
        # How many tasks share this machine's cores, or None if the executor decides that.
        self.workers = workers
        # A DataLoader's worker is one of several, each of which torch gives one thread.
        self.cores = 1 if get_worker_info() else core_count()
        self.is_shared = exchange is not None  # by all the tasks of the computation
        self.exchange = exchange or Exchange({CPU: spare_bytes})
        self.least_threads = max(1, self.cores // workers) if workers else 1  # for any one task
        self.retries = Retries(tries)
        self.background = Background()
        self.reading = Allowance(self.exchange.table, _SHARE_IN_FLIGHT)
        self.writing = Allowance(self.exchange.table, _SHARE_IN_FLIGHT)
        self._spare_bytes = spare_bytes
        self._ahead: dict[str, ReadAhead] = {}
        self._shares = budget.shares if budget else {}
        self._slots = {d: threading.Semaphore(share.slots) for d, share in self._shares.items()}
        self._devices = dict(budget.devices) if budget else {}
        self._done: Counter[str] = Counter()
        self._active = 0
        self._ended: set[str] = set()
        self._closed = False
        self._lock = threading.Lock()
        # The step for which each thread is writing, and the writes that go on behind tasks.
        self._writers: dict[int, Step | None] = {}
        self._writes_behind: set[Future[None]] = set()
        self._write_ended = threading.Condition()
        _in_this_process[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._spare_bytes, self.retries.tries, self.name, self.notice
        return Computation, (self.workers, None, None, *settings)

    def devices(self, names: tuple[str, ...]) -> tuple[torch.device, ...]:
        if names not in self._devices:
            devices = resolve_devices(names)
            if self.workers and not self.is_shared:
                devices = share_of_process(devices, self.workers)
            self._devices[names] = usable_devices(names, devices)
        return self._devices[names]

    def narrow(self, names: tuple[str, ...], chosen: tuple[str, ...]) -> None:
        """Use `chosen` wherever a step asks for `names`."""
        self._devices[names] = resolve_devices(chosen)

    @contextmanager
    def working(self, step: Step, task: Task, tasks: int) -> Iterator[None]:
        task.heap_slack = heap_slack(step, self.exchange.table.budget(CPU))
        HOST_POOL.spare = min(self.exchange.table.room(CPU) // 8, _MOST_IDLE_BYTES)
        with self._turn(step, task):
            with self._lock:
                self._active += 1
            try:
                yield
            finally:
                with self._lock:
                    self._active -= 1
                    self._done[step.name] += tasks

    def _turn(self, step: Step, task: Task) -> AbstractContextManager[Any]:
        """Waits until the task's device has room for it. The task is told its workspace."""
        device, peers = task.device, self.workers or self.cores
        if device == CPU:
            return nullcontext()
        if device in self._shares:
            task.workspace = self._shares[device].workspace
            return self._slots[device]
        allowed = allowed_bytes(step, device, peers * step.task_bytes)
        share = share_device(step, allowed, peers)
        task.workspace = share.workspace
        return slot_on(device, share.slots) if share.slots < peers else nullcontext()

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

    def wants(self, step: Step | None) -> bool:
        """Whether the step is still running. A backup, or a task after an error, comes too late."""
        name = CREATE_ARRAYS if step is None else step.name
        return not (self._closed or name in self._ended or (self.name, name) in _called_off)

    @contextmanager
    def writing_for(self, step: Step | None) -> Iterator[None]:
        """Wraps each write, and refuses a late task's. A step ends only once its writes have."""
        if self.notice and sync(self._notice_key.exists()):
            self.stop()
        try:
            with self._write_ended:
                if not self.wants(step):
                    raise Unwanted
                self._writers[threading.get_ident()] = step
            yield
        finally:
            with self._write_ended:
                self._writers.pop(threading.get_ident(), None)
                self._write_ended.notify_all()

    @cached_property
    def _notice_key(self) -> StorePath:
        assert self.notice is not None
        return self.notice()

    @contextmanager
    def giving_notice(self) -> Iterator[None]:
        """If the block fails, tell the tasks that are still running, or waiting, not to write."""
        try:
            yield
        except BaseException as error:
            try:
                if self.notice:
                    sync(self._notice_key.set(default_buffer_prototype().buffer.from_bytes(b"")))
            except Exception as failure:
                error.add_note(f"Tasks may go on writing, as they can't be told: {failure!r}")
            raise

    def write_behind(self, write: Callable[[], None]) -> Future[None]:
        """Start a write on another thread, from inside `writing_for`."""
        self._writes_behind.add(future := self.background.call(write))
        future.add_done_callback(self._writes_behind.discard)
        return future

    def step_ended(self, step: Step) -> None:
        self._ended.add(step.name)
        self._await_writes()
        self._stop_reading(step.name)
        self.reading.settle()
        self.writing.settle()
        self.exchange.step_ended(step)
        # The next step may need its memory in another form than these buffers.
        HOST_POOL.clear(keep=self.exchange.table.room(CPU))

    def task_ended(self, task: Task) -> None:
        trim_heap(task.heap_slack)
        # In a worker process nobody calls `close`, so each task ends the threads that it used.
        if not self.is_shared:
            self.background.rest()

    def stop(self) -> None:
        """Make the running tasks give up at their next read or write."""
        self._closed = True

    def close(self) -> None:
        """Once this returns, no task in this process writes anything more."""
        self.stop()
        try:
            self._await_writes()
            for name in list(self._ahead):
                self._stop_reading(name)
            self.background.close()
        finally:
            self.exchange.close()
            self.retries.forget()

    def _await_writes(self) -> None:
        with self._write_ended:
            self._writers.pop(threading.get_ident(), None)  # in case Ctrl-C cut this thread short
            self._write_ended.wait_for(lambda: all(map(self.wants, self._writers.values())))
        concurrent.futures.wait(self._writes_behind.copy())

    def _stop_reading(self, step_name: str) -> None:
        if ahead := self._ahead.pop(step_name, None):
            ahead.close()
