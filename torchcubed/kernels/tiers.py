"""Choosing between eager evaluation and a compiled kernel."""

import time
import warnings

import torch

from torchcubed._task import GraphNote, Task, current_task, note_fallback, note_mode, span
from torchcubed.devices.driver import CPU
from torchcubed.devices.registry import driver
from torchcubed.kernels import compiler
from torchcubed.kernels.kernel_table import Entry, Kernel, entry_for
from torchcubed.kernels.program import Call
from torchcubed.kernels.tiles import run_tiled

# What compiling costs. The first graph also pays for importing Inductor and probing the compiler.
_SECONDS_FOR_A_GRAPH, _SECONDS_FOR_THE_FIRST = 2.0, 15.0
# The share of the eager time that a kernel saves.
_SAVING = 0.5
_warned = False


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
    if obstacle := _obstacle(task, call, device):
        _explain(task, call, f"eager: {obstacle}")
        return _run_eagerly(call, device)

    entry = entry_for(call.program, device)
    if entry.untraceable:
        _explain(task, call, f"eager: Inductor is not trusted with {entry.untraceable[0]}")
        return _run_eagerly(call, device)
    kernel = entry.find(call.inputs)
    if task.graphs is not None:
        return _rehearse(task, call, entry, kernel)
    if kernel is None and task.compile is True:
        kernel = _build_or_raise(entry, call)
    if kernel is not None:
        note_mode("compiled")
        with span("compute"):
            return kernel.run(call.inputs)

    results, seconds = _run_timed(call, device)
    # The quicker of two runs, as one alone may have paid for torch's own start-up.
    ahead = min(seconds, entry.last_seconds) * task.repeats_ahead
    entry.last_seconds = seconds
    entry.eager_seconds += seconds
    # Work that keeps coming back in short jobs is compiled once it would have repaid that.
    if entry.failure is None and _repays(max(ahead, entry.eager_seconds)):
        _try_to_build(entry, call)
    if entry.failure is not None:
        note_fallback("torch.compile", f"it failed, so the graph ran eagerly: {entry.failure}")
    return results


def _obstacle(task: Task, call: Call, device: torch.device) -> str | None:
    if task.debug:
        return "debug=True"
    if task.compile is False:
        return "compile=False"
    if driver(device.type).compiler is None:
        return f"there is no compiler for {device.type} devices"
    if any(0 in tensor.shape for tensor in call.inputs):
        return "an input is empty"
    return None


def _run_eagerly(call: Call, device: torch.device) -> list[torch.Tensor]:
    note_mode("eager")
    with span("compute"):
        return run_tiled(call) if device == CPU else call.program.run(call.inputs)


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


def _repays(seconds_of_eager_work: float) -> bool:
    cost = _SECONDS_FOR_A_GRAPH if compiler.is_warm() else _SECONDS_FOR_THE_FIRST
    return _SAVING * seconds_of_eager_work > cost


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
    # While one thread compiles, the others go on eagerly.
    if not compiler.COMPILER_LOCK.acquire(blocking=False):
        return
    try:
        entry.build(call)
    except Exception as error:
        entry.failure = _cause(error, entry.device)
        if not _warned:
            _warned = True
            message = f"torchcubed could not compile, and runs eagerly: {entry.failure}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    finally:
        compiler.COMPILER_LOCK.release()


def _cause(error: Exception, device: torch.device) -> str:
    needs = "a C++ compiler" if device == CPU else "Triton, a C compiler"
    summary = (str(error).strip() or "no message").splitlines()[0]
    return (
        f"{type(error).__name__}: {summary}. Inductor needs {needs} and Python's headers: "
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
    elif _repays(ahead):
        decision = f"compiled after two chunks: about {ahead:.0f} s of eager work lie ahead"
    else:
        decision = f"eager: about {ahead:.2g} s of work ahead would not repay compiling"
    try:
        source = kernel.source if kernel else compiler.generate(call, entry.device).source
    except Exception as error:
        source, decision = None, f"cannot be compiled: {_cause(error, entry.device)}"
    _explain(task, call, decision, source)
    return decision


def _explain(task: Task, call: Call, decision: str, source: str | None = None) -> None:
    if task.graphs is not None:
        task.graphs.append(GraphNote(call.program.text(), decision, source))
