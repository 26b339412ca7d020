"""Timing sets of jobs on several runners: the table, its targets and its plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.machine import CORES
from benchmarks.results import Cell, Results, Target
from benchmarks.settings import Settings
from benchmarks.timing import Runner, best_times

Times = dict[str, np.ndarray]
# Which runner must be how many times as fast as which other, on average or on every job.
Aim = tuple[str, str, str, float]


def compare(
    name: str,
    title: str,
    method: str,
    job_sets: dict[str, list[Any]],
    runners: dict[str, Runner],
    aims: Sequence[Aim],
    settings: Settings,
) -> Results:
    chosen = [each for each in runners if each in (settings.runners or runners)]
    rows: list[list[Cell]] = []
    found, everything = [], []
    for kind, jobs in job_sets.items():
        times = {
            each: np.array(best_times(runners[each], jobs, settings.repeats, settings.folder))
            for each in chosen
        }
        cases = list(map(str, jobs))
        rows += map(list, zip(cases, *times.values(), strict=True))
        for peer in (each for each in ("cubed", "dask") if each in times):
            ratios = [_geometric_mean(times[peer] / each) for each in times.values()]
            rows.append([f"**times as fast as {runners[peer].label}, {kind}**", *ratios])
        found += targets(kind, cases, times, runners, aims)
        everything.append(times)
    _plot(
        [str(job) for jobs in job_sets.values() for job in jobs],
        {each: np.concatenate([times[each] for times in everything]) for each in chosen},
        runners,
        settings.folder / f"{name}.png",
    )
    return Results(
        title,
        f"Seconds from Zarr to Zarr, planning included, on {CORES} threads with the files in the "
        f"page cache: the best of {settings.repeats} warm runs, at {settings.scale:g} times the "
        "standard sizes. The first run is one run in a new process with an empty kernel cache, "
        f"imports aside. Ratios are geometric means. {method}",
        ["Job", *(runners[each].label for each in chosen)],
        rows,
        found,
    )


def targets(
    kind: str, cases: list[str], times: Times, runners: dict[str, Runner], aims: Sequence[Aim]
) -> list[Target]:
    found = []
    for ours, peer, summary, limit in aims:
        if ours in times and peer in times:
            ratios = times[peer] / times[ours]
            name = f"Times as fast as {runners[peer].label}, {runners[ours].label}: {summary}"
            if summary == "worst case":
                name, value = f"{name} ({cases[ratios.argmin()]})", float(ratios.min())
            else:
                name, value = f"{name} ({kind})", _geometric_mean(ratios)
            found.append(Target(name, value, "at least", limit))
    return found


def _geometric_mean(values: np.ndarray) -> float:
    return float(np.exp(np.log(values).mean()))


def _plot(cases: list[str], times: Times, runners: dict[str, Runner], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    styles = {
        "cubed": {"marker": "s", "color": "#0072b2"},
        "dask": {"marker": "D", "color": "#009e73"},
        "built": {"marker": "o", "color": "#d55e00", "markersize": 9},
        "cold": {"marker": "o", "color": "#d55e00", "markersize": 9, "fillstyle": "none"},
        "io": {"marker": "x", "color": "grey"},
    }
    figure = Figure(figsize=(9, 1.6 + 0.28 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for name, style in styles.items():
        if name in times:
            axes.plot(times[name], cases, linestyle="none", label=runners[name].label, **style)
    axes.set(xscale="log", xlabel="seconds (less is better)", ylim=(len(cases) - 0.5, -0.5))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(color="0.9")
    if axes.lines:
        figure.legend(loc="outside upper center", ncols=len(styles), frameon=False)
        figure.savefig(path, dpi=130)
