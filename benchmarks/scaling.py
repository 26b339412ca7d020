"""Ten times the data, or ten times the chunks, should take at most twelve times as long."""

import math

from benchmarks.jobs import prepare
from benchmarks.results import Cell, Results, Target
from benchmarks.settings import Settings
from benchmarks.timing import TORCHCUBED, best_times
from benchmarks.workloads import WORKLOADS, Layout, Workload

_FEW_LARGE_CHUNKS = Layout(grid=(4, 1, 1), chunks=(20, 500, 500))
_MANY_SMALL_CHUNKS = Layout(grid=(1000, 1, 1), chunks=(4, 20, 20))
_CASES = (
    ("quadratic-means", _FEW_LARGE_CHUNKS),
    ("z-score", _FEW_LARGE_CHUNKS),
    ("quadratic-means", _MANY_SMALL_CHUNKS),
    ("small-chunks", _MANY_SMALL_CHUNKS),
)


def measure(settings: Settings) -> Results:
    bases = [WORKLOADS[name].with_layout(layout).scaled(settings.scale) for name, layout in _CASES]
    jobs = [
        prepare(workload, "raw", settings.folder)
        for base in bases
        for workload in (base, _ten_times(base))
    ]
    times = best_times(TORCHCUBED, jobs, settings.repeats, settings.folder)
    rows: list[list[Cell]] = []
    targets = []
    for base, once, tenfold in zip(bases, times[::2], times[1::2], strict=True):
        layout = base.inputs[0]
        case = f"{base.name}, {math.prod(layout.grid):,} chunks of {layout.chunks}"
        rows.append([case, once, tenfold])
        targets.append(Target(f"Times the time: {case}", tenfold / once, "at most", 12))
    return Results(
        "Scaling",
        "Seconds for torchcubed, warm, planning included, with no codec. The larger job has ten "
        "times as many chunks of the same size: large chunks test the data, small ones the plan.",
        ["Workload", "As named", "Ten times as much"],
        rows,
        targets,
    )


def _ten_times(workload: Workload) -> Workload:
    first = workload.inputs[0]
    return workload.with_layout(Layout((10 * first.grid[0], *first.grid[1:]), first.chunks))
