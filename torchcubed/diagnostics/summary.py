"""The few lines that sum up a report."""

import re
from collections import Counter
from collections.abc import Sequence

from torchcubed._task import Chunk, Compilation, Fallback, Transfer
from torchcubed.diagnostics.progress import Progress, StepProgress
from torchcubed.diagnostics.timeline import Timeline
from torchcubed.diagnostics.wording import counted, duration, first, one_line, size

_MOST_LISTED, _MOST_ROUTES = 8, 4


def headline(chunks: Sequence[Chunk], timeline: Timeline) -> str:
    if not chunks:
        return (
            "torchcubed report: no chunk was computed under a Spec with array_namespace=torchcubed"
        )
    arrays = counted(len({chunk.array for chunk in chunks}), "array")
    return (
        f"torchcubed report: {counted(len(chunks), 'chunk')} of {arrays} "
        f"in {duration(timeline.seconds)}"
    )


def of_modes(chunks: Sequence[Chunk]) -> str:
    modes = Counter(chunk.mode for chunk in chunks).most_common()
    return ", ".join(f"{count:,} {mode}" for mode, count in modes)


def of_devices(chunks: Sequence[Chunk]) -> str:
    devices = Counter(chunk.device for chunk in chunks).most_common()
    shown, others = first(devices, _MOST_LISTED, "device")
    return ", ".join([*(f"{count:,} on {device}" for device, count in shown), *others])


def of_time(timeline: Timeline) -> str:
    spent = [f"{phase} {duration(total)}" for phase, total in timeline.totals().items() if total]
    return ", ".join(spent) or "none measured"


def of_compilations(compilations: Sequence[Compilation]) -> str:
    parts = []
    for cached, verb in ((False, "compiled"), (True, "loaded from the cache")):
        if times := [each.seconds for each in compilations if each.cached == cached]:
            parts.append(f"{len(times):,} {verb} in {duration(sum(times))}")
    return ", ".join(parts) or "none compiled or loaded"


def of_transfers(transfers: Sequence[Transfer]) -> str:
    """Between devices, or between types of device where the routes are many."""
    many = len({transfer[:2] for transfer in transfers}) > _MOST_ROUTES
    routes: Counter[tuple[str, ...]] = Counter()
    for *ends, nbytes in transfers:
        routes[tuple(end.partition(":")[0] if many else end for end in ends)] += nbytes
    moved = [f"{size(nbytes)} from {a} to {b}" for (a, b), nbytes in routes.most_common()]
    return ", ".join(moved) or "none"


def of_memory(runs: Sequence[Progress]) -> str:
    """The summary's line on memory, for the computation that came nearest to its bound."""
    measured = [(peak, run) for run in runs if (peak := run.peak_bytes) is not None]
    if not measured:
        return "not measured"
    peak, run = max(measured, key=lambda each: each[0] / max(each[1].allowed_bytes, 1))
    against = f"{size(peak)} of {size(run.allowed_bytes)} allowed"
    if run.workers_here is None:
        return f"{against} for each worker's process, imports included"
    workers = counted(run.workers_here, "worker")
    return f"{against} for {workers}, on top of {size(run.bytes_before)} held before"


def slowest_steps(runs: Sequence[Progress], limit: int) -> tuple[Sequence[StepProgress], list[str]]:
    """The slowest steps in the order in which they ran, and a line that counts the others."""
    steps = [step for run in runs for step in run.steps.values() if step.started is not None]
    slowest, others = first(sorted(steps, key=lambda step: -step.seconds), limit, "step")
    return sorted(slowest, key=lambda step: step.started or 0), others


def chunks_done(step: StepProgress) -> str:
    return f"{step.tasks:,}" if step.done == step.tasks else f"{step.done:,} of {step.tasks:,}"


def of_steps(runs: Sequence[Progress]) -> list[str]:
    shown, others = slowest_steps(runs, _MOST_LISTED)
    lines = [
        f"{duration(step.seconds):>8}  {one_line(step.title)} "
        f"({chunks_done(step)} chunk{'s' * (step.tasks != 1)})"
        for step in shown
    ]
    return lines + others


def of_fallbacks(fallbacks: Sequence[Fallback]) -> list[str]:
    shown, others = first(fallbacks, _MOST_LISTED, "fallback")
    lines = []
    for each in shown:
        lines.append(one_line(f"{each.function}, {counted(each.count, 'time')}: {each.reason}"))
        lines.append(f"  {remedy(each)}")
    return lines + others or ["none"]


# What a user can do about each kind of fallback.


# The first pattern that is found in "function: reason" decides.
_REMEDIES = {
    r"^torch\.compile: ": "Mend the compiler, or pass compile=False to the Spec to stop trying.",
    r"^dask: ": "To keep it on torch, use torchcubed.lazy, or xarray's chunk_manager='torchcubed'.",
    r"would not compile": "Remove what the compiler objects to, or pass compile=False to the Spec.",
    r"devices (lack this operation|are not trusted)": (
        "Move the array with to_device('cpu') first, so that its chunks do not go back and forth."
    ),
    r"devices lack": "Cast to a dtype that the device has, or use to_device('cpu') for this part.",
    r"^numpy\.asarray: |needs NumPy arrays": (
        "Keep the chunk as it is in your function, and use x.__array_namespace__() or "
        "torchcubed.tensor_function in place of code that needs a NumPy array."
    ),
    r"torch has no": "If this part is slow, use numbers: times as int64, labels as codes.",
}
_OTHERWISE = (
    "If this part is slow, write it with the Array API's functions, "
    "or in torch with torchcubed.tensor_function."
)


def remedy(fallback: Fallback) -> str:
    cause = f"{fallback.function}: {fallback.reason}"
    found = (advice for pattern, advice in _REMEDIES.items() if re.search(pattern, cause))
    return next(found, _OTHERWISE)
