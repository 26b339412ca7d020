"""The running task: the settings that every layer reads, and the log that every layer writes."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

Mode = Literal["numpy", "eager", "compiled", "copy"]
Phase = Literal["read", "copy", "compile", "compute", "write"]
CompileOption = bool | Literal["auto"]
_ROOMY_WORKSPACE = 256 << 20


class Chunk(NamedTuple):
    """A chunk that a task produced."""

    array: str
    coords: tuple[int, ...]
    device: str
    mode: Mode


class Transfer(NamedTuple):
    """A copy between two devices."""

    source: str
    target: str
    nbytes: int


class Fallback(NamedTuple):
    """An operation that left its device, the compiler or torch, and how often it did."""

    function: str
    reason: str
    count: int  # type: ignore[assignment]


class Compilation(NamedTuple):
    """A graph that was compiled, or loaded from the kernel cache."""

    seconds: float
    cached: bool


class Span(NamedTuple):
    """A stretch of wall-clock time that one thread spent in one phase."""

    phase: Phase
    start: float
    end: float
    worker: str


class GraphNote(NamedTuple):
    """One recorded graph, as `explain` shows it."""

    text: str
    decision: str
    source: str | None
    # For a graph that would run eagerly: gives its source, which takes the compiler seconds.
    generate: Callable[[], str] | None = None


@dataclass
class TaskLog:
    """What one task did. It travels back from the worker with the task's result."""

    chunks: list[Chunk] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    fallbacks: Counter[tuple[str, str]] = field(default_factory=Counter)
    compilations: list[Compilation] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    peak_bytes: int | None = None  # of the worker's process, if it is not the caller's


@dataclass
class Task:
    """The context of a chunk function. Operations are deferred only inside one."""

    device: torch.device
    compile: CompileOption = False
    debug: bool = False
    # Pending operations are evaluated before they keep more than this many bytes alive.
    pending_limit: int = 256 << 20
    # On an accelerator: the bytes that an operation's temporaries may take.
    workspace: int = _ROOMY_WORKSPACE
    # How far the process may grow before malloc is made to give back what has been freed.
    heap_slack: int = 64 << 20
    # How many more times this worker expects to evaluate the graphs of this task.
    repeats_ahead: float = 0
    threads: Callable[[], int] | None = None
    # For work at which the tasks of this process take turns, if they share the machine's cores.
    all_threads: int | None = None
    # A list only while a plan is being explained.
    graphs: list[GraphNote] | None = None
    log: TaskLog = field(default_factory=TaskLog)
    modes: set[Mode] = field(default_factory=set)
    origin: Mode = "copy"

    @property
    def mode(self) -> Mode:
        """The slowest way in which any of the task's work ran."""
        slowest_first: tuple[Mode, ...] = ("numpy", "eager", "compiled")
        return next((mode for mode in slowest_first if mode in self.modes), self.origin)


_current: ContextVar[Task | None] = ContextVar("torchcubed_task", default=None)
current_task = _current.get


@contextmanager
def running(task: Task | None) -> Iterator[None]:
    token = _current.set(task)
    try:
        yield
    finally:
        _current.reset(token)


def workspace() -> int:
    task = current_task()
    return task.workspace if task else _ROOMY_WORKSPACE


def note_mode(mode: Mode) -> None:
    """Say that the task computed something in this way."""
    if task := current_task():
        task.modes.add(mode)


def note_origin(mode: Mode) -> None:
    """Say how the task made data from nothing. That counts only if it computes nothing else."""
    if task := current_task():
        task.origin = mode


def note_fallback(function: str, reason: str) -> None:
    if task := current_task():
        task.log.fallbacks[function, reason] += 1


@contextmanager
def span(phase: Phase) -> Iterator[None]:
    start = time.time()
    try:
        yield
    finally:
        if task := current_task():
            worker = f"{os.getpid()}/{threading.current_thread().name}"
            task.log.spans.append(Span(phase, start, time.time(), worker))
