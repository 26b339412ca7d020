"""Choosing between eager evaluation and a compiled kernel."""

import time
import warnings
from collections.abc import Callable
from functools import cache, partial

import torch

from torchcubed._task import GraphNote, Task, current_task, note_fallback, note_mode, span
from torchcubed.devices.driver import CPU
from torchcubed.devices.registry import driver
from torchcubed.devices.torch_internals import REMEDY
from torchcubed.kernels import build_queue, compiler, disk_cache
from torchcubed.kernels.kernel_table import BuilderError, Entry, Kernel, entry_for
from torchcubed.kernels.program import Call
from torchcubed.kernels.tiles import run_tiled

# About what a build takes. A graph is compiled once this much of its eager work lies ahead of a
# worker, or behind it in this process and earlier ones.
_SECONDS_OF_EAGER_WORK = 10.0
# A process that repeats a job, as a notebook does, is likely to outlast the builder and to go on
# repeating. There a graph needs only this much eager time in the computations that have ended.
_SECONDS_OF_REPEATED_WORK = 1.0
_SIGNS_OF_ANOTHER_TORCH = (
    "UnsupportedTorch",
    "ImportError",
    "ModuleNotFoundError",
    "AttributeError",
    "TypeError",
)
_warned = False
_ran_eagerly: set[Entry] = set()  # since the last computation ended


class CompilationError(RuntimeError):
    pass


def run_call(call: Call) -> list[torch.Tensor]:
    task, device = current_task(), call.inputs[0].device
    if task is None:
        return _run_eagerly(call, device)
    if driver(device.type).compiler == "device" and not task.debug:
        _explain(task, call, f"compiled by {device.type} itself")
        note_mode("compiled")
        with span("compute"):
            return call.program.run(call.inputs)
    is_empty = any(0 in tensor.shape for tensor in call.inputs)
    if obstacle := why_eager(task, device) or (is_empty and "an input is empty"):
        _explain(task, call, f"eager: {obstacle}")
        return _run_eagerly(call, device)

    entry = entry_for(call.program, device)
    if entry.untraceable:
        _explain(task, call, f"eager: Inductor is not trusted with {entry.untraceable[0]}")
        return _run_eagerly(call, device)
    kernel = entry.find(call.inputs)
    if task.graphs is not None:
        return _rehearse(task, call, entry, kernel)
    if kernel is None and task.compile is True and compiler.can_build(device):
        kernel = _build_or_raise(entry, call)
    if kernel is not None:
        note_mode("compiled")
        with span("compute"):
            return kernel.run(call.inputs)

    _ran_eagerly.add(entry)
    # The quicker of two runs, as one alone may have paid for torch's own start-up.
    ahead = min(entry.last_seconds, entry.eager_seconds - entry.last_seconds) * task.repeats_ahead
    is_due = task.compile is True or _is_due(entry, ahead)
    if entry.failure is None and is_due:
        _try_to_build(entry, call)
    if entry.failure is not None:
        note_fallback("torch.compile", f"it failed, so the graph ran eagerly: {entry.failure}")
    results, entry.last_seconds = _run_timed(call, device)
    entry.eager_seconds += entry.last_seconds
    return results


def computation_ended() -> None:
    """Remember the time that its graphs took eagerly, so that a repeated job gets kernels."""
    entries = list(_ran_eagerly)
    _ran_eagerly.difference_update(entries)
    for entry in entries:
        entry.computation_ended()


def why_eager(task: Task, device: torch.device) -> str | None:
    """What keeps everything in a task from the compiler, if anything does."""
    if task.debug:
        return "debug=True"
    if task.compile is False:
        return "compile=False"
    if driver(device.type).compiler is None:
        return f"there is no compiler for {device.type} devices"
    return None


def _run_eagerly(call: Call, device: torch.device) -> list[torch.Tensor]:
    note_mode("eager")
    with span("compute"):
        is_lazy = driver(device.type).compiler == "device"
        return call.program.run(call.inputs) if is_lazy else run_tiled(call)


def _run_timed(call: Call, device: torch.device) -> tuple[list[torch.Tensor], float]:
    # This thread's own time, which waiting for the GIL or for a core does not inflate.
    start = time.thread_time()
    results = _run_eagerly(call, device)
    return results, max(time.thread_time() - start, _unseen_seconds(call, device))


def _unseen_seconds(call: Call, device: torch.device) -> float:
    """An accelerator works on after the call returns. Estimate that rather than wait for it."""
    if device == CPU:
        return 0
    moved = 3 * len(call.program.operations) * max(tensor.nbytes for tensor in call.inputs)
    return moved / 1e12


def _is_due(entry: Entry, seconds_ahead: float) -> bool:
    if max(seconds_ahead, entry.inherited_seconds + entry.eager_seconds) > _SECONDS_OF_EAGER_WORK:
        return True
    if not (entry.seconds_before and _has_builder(entry.device)):
        return False
    # Once the builder has imported the compiler, a repeated job's lesser graphs cost little more.
    return entry.seconds_before >= _SECONDS_OF_REPEATED_WORK or build_queue.is_running()


def _has_builder(device: torch.device) -> bool:
    return device == CPU and not compiler.IS_WINDOWS


def _build_or_raise(entry: Entry, call: Call) -> Kernel:
    try:
        return entry.build(call)
    except Exception as error:
        raise CompilationError(
            f"compile=True, but compiling failed: {_cause(error, entry.device)}. "
            "Or pass compile='auto' or compile=False to run without the compiler."
        ) from error


def _try_to_build(entry: Entry, call: Call) -> None:
    global _warned
    try:
        if _has_builder(entry.device):
            entry.order(call)
        # An accelerator's kernels are built where its context is. Other threads go on eagerly.
        elif compiler.COMPILER_LOCK.acquire(blocking=False):
            try:
                entry.build(call)
            finally:
                compiler.COMPILER_LOCK.release()
    except Exception as error:
        entry.failure = _cause(error, entry.device)
        if not _warned:
            _warned = True
            message = f"torchcubed could not compile, and runs eagerly: {entry.failure}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _cause(error: Exception, device: torch.device) -> str:
    if isinstance(error, compiler.UnsupportedSystem):
        return str(error)
    if isinstance(error, OSError) and str(disk_cache.directory()) in str(error):
        return f"{error}. Set TORCHCUBED_CACHE_DIR to a directory that only you can write to"
    needs = "a C++ compiler" if device == CPU else "Triton, a C compiler"
    summary = (str(error).strip() or "no message").splitlines()[0]
    kind = "" if isinstance(error, BuilderError) else f"{type(error).__name__}: "
    if f"{kind}{summary}".startswith(_SIGNS_OF_ANOTHER_TORCH) and "triton" not in summary.lower():
        return (
            f"{kind}{summary}. The compiler of torch {torch.__version__} is not one that this "
            f"torchcubed knows: {REMEDY}"
        )
    return (
        f"{kind}{summary}. Inductor needs {needs} and Python's headers: "
        "install them (on Debian, `apt install g++ python3-dev`), or name the compiler in CXX"
    )


def _rehearse(task: Task, call: Call, entry: Entry, kernel: Kernel | None) -> list[torch.Tensor]:
    """Say what would happen to a call, and build nothing."""
    modes = set(task.modes)
    results, seconds = _run_timed(call, entry.device)
    text = call.program.text()
    known = next((graph for graph in task.graphs or () if graph.text == text), None)
    decision = known.decision if known else _decide(task, call, entry, kernel, seconds)
    if decision.startswith("compiled"):
        task.modes = modes | {"compiled"}
    return results


def _decide(task: Task, call: Call, entry: Entry, kernel: Kernel | None, seconds: float) -> str:
    ahead = seconds * task.repeats_ahead
    if kernel is not None:
        decision = "compiled: the kernel is in the cache"
    elif task.compile is True:
        decision = "compiled: compile=True"
    elif _is_due(entry, ahead):
        decision = f"eager until its kernel is built: about {ahead:.2g} s of eager work lie ahead"
    else:
        decision = f"eager: about {ahead:.2g} s of work ahead would not repay compiling"
        recipe = compiler.Recipe.of(call, entry.device)
        _explain(task, call, decision, generate=cache(partial(_source_or_cause, recipe)))
        return decision
    try:
        source = kernel.source if kernel else compiler.generate(call, entry.device).source
    except Exception as error:
        source, decision = None, f"cannot be compiled: {_cause(error, entry.device)}"
    _explain(task, call, decision, source)
    return decision


def _source_or_cause(recipe: compiler.Recipe) -> str:
    try:
        return compiler.generate_from(recipe).source
    except Exception as error:
        return f"It cannot be compiled: {_cause(error, recipe.device)}"


def _explain(
    task: Task,
    call: Call,
    decision: str,
    source: str | None = None,
    generate: Callable[[], str] | None = None,
) -> None:
    if task.graphs is not None:
        task.graphs.append(GraphNote(call.program.text(), decision, source, generate))
