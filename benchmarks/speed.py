"""Every workload on every runner, and the speed targets."""

from dataclasses import replace

import numpy as np

from benchmarks.jobs import prepare
from benchmarks.machine import CORES
from benchmarks.results import Cell, Results, Target
from benchmarks.settings import Settings
from benchmarks.timing import CUBED, DASK, TORCHCUBED, Runner, best_times
from benchmarks.workloads import WORKLOADS

RUNNERS = {
    "cubed": CUBED,
    "dask": DASK,
    "warm": TORCHCUBED,
    "cold": replace(TORCHCUBED, label="first call", warm_up="imports"),
    "eager": replace(TORCHCUBED, label="compile=False", options={"compile": False}),
    "compiled": replace(
        TORCHCUBED, label="compile=True", options={"compile": True}, keeps_kernels=True
    ),
    "by-hand": Runner("By hand", "benchmarks.by_hand:run_by_hand", keeps_kernels=True),
    "io": Runner("I/O alone", "benchmarks.by_hand:run_io_alone", checked=False),
}

# Which runner must be how many times as fast as which other, on average or on every workload.
_TARGETS = (
    ("warm", "cubed", "geometric mean", 6),
    ("warm", "dask", "geometric mean", 2),
    ("warm", "dask", "worst case", 1),
    ("cold", "cubed", "worst case", 1),
)


def measure(settings: Settings) -> Results:
    jobs = [
        prepare(workload.scaled(settings.scale), codec, settings.folder)
        for workload in settings.pick(WORKLOADS)
        for codec in settings.codecs
    ]
    times = {
        name: np.array(best_times(RUNNERS[name], jobs, settings.repeats, settings.folder))
        for name in settings.runners or RUNNERS
    }
    cases = [str(job) for job in jobs]
    rows: list[list[Cell]] = [list(row) for row in zip(cases, *times.values(), strict=True)]
    rows.append(["geometric mean", *map(_geometric_mean, times.values())])
    for peer in ("cubed", "dask"):
        if peer in times:
            ratios = [_geometric_mean(times[peer] / each) for each in times.values()]
            rows.append([f"times as fast as {RUNNERS[peer].label}", *ratios])
    _plot(cases, times, settings)
    return Results(
        "Speed",
        f"Seconds from Zarr to Zarr, planning included, on {CORES} threads with the files in the "
        f"page cache: the best of {settings.repeats} warm runs, at {settings.scale:g} times the "
        "standard sizes. The first call is one run in a new process with an empty kernel cache, "
        "imports aside. All values are checked against NumPy, except those of I/O alone.",
        ["Workload", *(RUNNERS[name].label for name in times)],
        rows,
        targets(cases, times),
    )


def targets(cases: list[str], times: dict[str, np.ndarray]) -> list[Target]:
    found = []
    for ours, peer, summary, limit in _TARGETS:
        if ours in times and peer in times:
            ratios = times[peer] / times[ours]
            name = f"{ours.capitalize()}, times as fast as {RUNNERS[peer].label}: {summary}"
            if summary == "worst case":
                name, value = f"{name} ({cases[ratios.argmin()]})", float(ratios.min())
            else:
                value = _geometric_mean(ratios)
            found.append(Target(name, value, "at least", limit))
    return found


def _geometric_mean(values: np.ndarray) -> float:
    return float(np.exp(np.log(values).mean()))


def _plot(cases: list[str], times: dict[str, np.ndarray], settings: Settings) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    styles = {
        "cubed": {"marker": "s", "color": "#0072b2"},
        "dask": {"marker": "D", "color": "#009e73"},
        "warm": {"marker": "o", "color": "#d55e00", "markersize": 9},
        "cold": {"marker": "o", "color": "#d55e00", "markersize": 9, "fillstyle": "none"},
        "by-hand": {"marker": "|", "color": "black", "markersize": 14},
        "io": {"marker": "x", "color": "grey"},
    }
    figure = Figure(figsize=(9, 1.6 + 0.35 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for name, style in styles.items():
        if name in times:
            axes.plot(times[name], cases, linestyle="none", label=RUNNERS[name].label, **style)
    axes.set(xscale="log", xlabel="seconds (less is better)", ylim=(len(cases) - 0.5, -0.5))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(color="0.9")
    if axes.lines:
        figure.legend(loc="outside upper center", ncols=len(styles), frameon=False)
        figure.savefig(settings.folder / "speed.png", dpi=130)
