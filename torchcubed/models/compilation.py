"""Choosing between running a model eagerly and compiling it."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchcubed._task import (
    Compilation,
    GraphNote,
    Task,
    current_task,
    note_fallback,
    note_mode,
    span,
)
from torchcubed.devices.heap import reuse_freed_tensors
from torchcubed.devices.registry import driver
from torchcubed.devices.torch_internals.dynamo import dynamo_counts
from torchcubed.kernels import compiler
from torchcubed.kernels.tiers import why_eager
from torchcubed.models.structure import Structure
from torchcubed.models.traced import Traced

# A model's time goes mostly to convolutions and products, which compiling leaves as they are.
_SECONDS_TO_COMPILE, _SAVING = 60.0, 0.2
# The most graphs compiled for one model, which is within Dynamo's limit on recompiling.
_MOST_GRAPHS = 6


class Tiers:
    """How one model runs on one device."""

    def __init__(self, name: str, device: torch.device, structure: Structure) -> None:
        reuse_freed_tensors()
        self._name = name
        self._structure = structure
        self._device = device
        self._driver = driver(device.type)
        self._traced = Traced()
        self._failure: str | None = None
        # The times of the last two batches, as one alone may include torch's own start-up.
        self._seconds = deque([0.0], maxlen=2)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, batches: float) -> Any:
        """Call `function` on one of a chunk's `batches`."""
        task, call = current_task(), partial(function, *args, **kwargs)
        if task is None:
            return call()
        if self._structure.is_compiled:
            return self._run_as_compiled(task, call)
        if self._driver.compiler == "device" and not task.debug:
            self._explain(task, f"compiled by {self._device.type} itself")
            note_mode("compiled")
            with span("compute"):
                return self._driver.call(self._name, call, ())
        if obstacle := why_eager(task, self._device):
            self._explain(task, f"eager: {obstacle}")
            return self._run_eagerly(task, call)
        if task.graphs is not None:
            return self._rehearse(task, call, batches)

        with span("compute"):
            compiled = None if self._failure else self._traced.run(function, args, kwargs)
        ahead = min(self._seconds) * batches * task.repeats_ahead
        if not (compiled or self._failure) and (task.compile is True or _repays(ahead)):
            compiled = self._compile(function, args, kwargs, wait=task.compile is True)
        if compiled:
            note_mode("compiled")
            return compiled[0]
        result = self._run_eagerly(task, call)
        if self._failure:
            note_fallback(self._name, f"it would not compile, so it ran eagerly: {self._failure}")
        return result

    def _run_as_compiled(self, task: Task, call: Callable[[], Any]) -> Any:
        """The user's own `torch.compile` decides, whatever the Spec says."""
        self._explain(task, "compiled by your own call of torch.compile")
        note_mode("eager" if self._structure.has_eager_modules else "compiled")
        if task.graphs is not None:
            with torch.compiler.set_stance("force_eager"):
                return call()
        (graphs, hits), start = dynamo_counts(), time.perf_counter()
        with span("compute"):
            result = self._driver.call(self._name, call, ())
        if (now := dynamo_counts())[0] > graphs:
            is_cached = now[1] - hits >= now[0] - graphs
            task.log.compilations.append(Compilation(time.perf_counter() - start, is_cached))
        return result

    def _run_eagerly(self, task: Task, call: Callable[[], Any]) -> Any:
        note_mode("eager")
        # This thread's own time, which waiting for the GIL or for a core does not inflate.
        start = time.thread_time()
        with span("compute"):
            result = self._driver.call(self._name, call, ())
        self._seconds.append(time.thread_time() - start)
        if task.debug:
            self._driver.synchronize(self._device)
        return result

    def _compile(self, function: Any, args: Any, kwargs: Any, *, wait: bool) -> tuple[Any] | None:
        if not compiler.COMPILER_LOCK.acquire(blocking=wait):
            return None
        try:
            # Another thread may have tried in the meantime.
            if self._failure:
                return None
            if compiled := self._traced.run(function, args, kwargs):
                return compiled
            if self._traced.graphs >= _MOST_GRAPHS:
                self._failure = f"its arguments or its state called for over {_MOST_GRAPHS} graphs"
                return None
            with span("compile"), compiler.compiling():
                return self._try_to_compile(function, args, kwargs)
        finally:
            compiler.COMPILER_LOCK.release()

    def _try_to_compile(self, function: Any, args: Any, kwargs: Any) -> tuple[Any] | None:
        try:
            return self._traced.compile_and_run(function, args, kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # one of the model's own arises again when it runs eagerly
            summary = (str(error).strip() or "no message").splitlines()[0]
            self._failure = f"{type(error).__name__}: {summary}"
            return None

    def _rehearse(self, task: Task, call: Callable[[], Any], batches: float) -> Any:
        """Say what would happen, and build nothing."""
        modes = set(task.modes)
        result = self._run_eagerly(task, call)
        ahead = self._seconds[-1] * batches * task.repeats_ahead
        if task.compile is True:
            decision = "compiled if Dynamo can capture it: compile=True"
        elif _repays(ahead):
            decision = f"compiled after two batches: about {ahead:.0f} s of eager work lie ahead"
        else:
            decision = f"eager: about {ahead:.2g} s of work ahead would not repay compiling"
        if decision.startswith("compiled"):
            task.modes = modes | {"compiled"}
        self._explain(task, decision)
        return result

    def _explain(self, task: Task, decision: str) -> None:
        text = f"tensor_function({self._name})"
        if task.graphs is not None and all(note.text != text for note in task.graphs):
            task.graphs.append(GraphNote(text, decision, None))


def _repays(seconds_of_eager_work: float) -> bool:
    return _SAVING * seconds_of_eager_work > _SECONDS_TO_COMPILE
