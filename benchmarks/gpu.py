"""The tests and the benchmarks of a GPU machine, in one report. No failure stops the rest.

    python -m benchmarks.gpu test [arguments for pytest]
    python -m benchmarks.gpu bench

Each part has a time limit, and together those come to less than eight minutes.
"""

import argparse
import json
import math
import os
import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.machine import CORES, describe
from benchmarks.results import Cell, Results, Target
from benchmarks.settings import Settings
from benchmarks.time_limits import run_within

SECONDS = dict(tests=105, inputs=70, kernels=60, device=60, cpu=45, dask=55, cupy=50)
_LATE, _GIGABYTE = "out of time", 1e9
_CENSUS_NEEDS = ("xarray", "cubed_xarray", "flox")


def test(options: argparse.Namespace, extra: list[str]) -> bool:
    out = options.folder / "gpu"
    (outcomes := out / "tests.jsonl").unlink(missing_ok=True)
    lacking = [name for name in _CENSUS_NEEDS if not find_spec(name)]
    paths = ["tests/gpu", "tests/lazy", *([] if lacking else ["tests/hooks/xarray/test_census.py"])]
    command = [sys.executable, "-m", "pytest", "-p", "tests.devices.plugin", "-q", "--tb=short"]
    command += [f"--device={options.device.partition(':')[0]}", f"--outcomes={outcomes}"]
    command += ["--continue-on-collection-errors", "--one-in=2"]
    if CORES > 2 and find_spec("xdist"):
        command += [f"--numprocesses={min(CORES, 12)}", "--maxschedchunk=1"]
    ending = _run("tests", [[*command, *paths, *extra]], options)
    found = _lines(outcomes)
    counts = Counter(outcome for _, outcome, _ in found)
    counted = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
    lines = [
        f"## Tests on {options.device}\n",
        f"{counted or 'None ran'}; {ending}. {describe()}. The whole output is in tests.log.\n",
        *([f"The xarray census was left out: it needs {', '.join(lacking)}.\n"] if lacking else []),
    ]
    for name, _, cause in (each for each in found if each[1] == "failed"):
        lines += [f"    {name}", f"        {' '.join(cause.split())[:300]}"]
    (out / "tests.md").write_text("\n".join(lines) + "\n")
    return ending.startswith("finished") and counts["passed"] > 0


def bench(options: argparse.Namespace) -> Results:
    from benchmarks import gpu_jobs

    out, names = options.folder / "gpu", list(options.jobs or gpu_jobs.NAMES)
    if unknown := set(names) - set(gpu_jobs.NAMES):
        raise SystemExit(f"No job is called {min(unknown)!r}: use {', '.join(gpu_jobs.NAMES)}")
    lacking = {job: each for job, each in gpu_jobs.NEEDS.items() if not find_spec(each)}
    notes = [f"{name} was left out: it needs {lacking[name]}" for name in names if name in lacking]
    names = [name for name in names if name not in lacking]
    if not names:
        raise SystemExit("; ".join(notes))
    for stale in out.glob("*.job"):
        stale.unlink()
    labels = {"device": f"torchcubed, {options.device}", "cpu": "torchcubed, CPU"}
    if find_spec("dask"):
        labels |= {"dask": "Dask"} | ({"cupy": "Dask with CuPy"} if find_spec("cupy") else {})
    given = json.loads(json.dumps(vars(options), default=str))
    endings, found = {}, {}
    for part in ("inputs", "kernels", *labels):
        (findings := out / f"{part}.jsonl").unlink(missing_ok=True)
        own = [name for name in names if part != "cupy" or name not in gpu_jobs.WITHOUT_CUPY]
        count = 1 if part in labels else max(1, min(CORES, len(own)))
        shares = [json.dumps([part, own[index::count], given]) for index in range(count)]
        commands = [[sys.executable, "-m", "benchmarks.gpu_parts", share] for share in shares]
        endings[part] = _run(part, commands, options)
        found[part] = dict(_lines(findings))
        if failed := [name for name in own if math.isnan(found[part].get(name, 0))]:
            endings[part] += f", but failed on {', '.join(failed)}"

    def cell(part: str, name: str) -> Cell:
        if part == "cupy" and name in gpu_jobs.WITHOUT_CUPY:
            return ""
        seconds = found[part].get(name, _LATE if endings[part].startswith(_LATE) else math.nan)
        is_peers_failure = part in ("dask", "cupy") and seconds != seconds
        return "failed" if is_peers_failure else seconds

    rows: list[list[Cell]] = [[name, *(cell(part, name) for part in labels)] for name in names]
    hardware, bandwidth = found["device"].get("link", (options.device, math.nan))
    nbytes = gpu_jobs.STREAMING.scaled(options.scale).nbytes
    share = nbytes / found["device"].get("streaming", math.nan) / bandwidth
    measure = f"Share of the link's bandwidth that streaming {nbytes / _GIGABYTE:.2g} GB reaches"
    timed = [each for row in rows for each in row[1:3] if each != _LATE]
    targets = [
        Target("Share of our runs that ended in time", len(timed) / len(rows) / 2, "at least", 1)
    ]
    results = Results(
        f"Jobs on {hardware}",
        f"Seconds from Zarr to Zarr for one warm run, at {options.scale:g} times the standard "
        f"sizes, with every value checked. torchcubed has compile='auto', and the kernels that a "
        f"run with compile={options.compile} left in its cache. A plain copy to the device "
        f"reaches {bandwidth / _GIGABYTE:.1f} GB/s.",
        ["Job", *labels.values()],
        rows,
        [Target(measure, share, "at least", 0.8), *targets] if "streaming" in names else targets,
    )
    results.save(out / "jobs")
    notes += [f"{part}.log: {each}" for part, each in endings.items()]
    with (out / "jobs.md").open("a") as file:
        file.write("\n" + "".join(f"- {each}\n" for each in notes))
    return results


def measure(settings: Settings) -> Results:
    """`python -m benchmarks gpu`: the same table, with no report."""
    import torch

    if not torch.cuda.is_available():
        raise SystemExit(f"No CUDA GPU is visible to torch {torch.__version__}")
    jobs = ["--jobs", *settings.workloads] if settings.workloads else []
    return bench(
        _parse(["bench", f"--folder={settings.folder}", f"--scale={settings.scale}", *jobs])[0]
    )


def _run(part: str, commands: list[list[str]], options: argparse.Namespace) -> str:
    limit, start = SECONDS[part] * options.patience, time.monotonic()
    print(f"{part}: at most {limit:.0f} s", flush=True)
    statuses = run_within(limit, commands, options.folder / "gpu" / f"{part}.log")
    ending = "finished" if not any(statuses) else f"ended with status {max(statuses, key=bool)}"
    return f"{_LATE if None in statuses else ending} after {time.monotonic() - start:.0f} s"


def _lines(path: Path) -> list[Any]:
    """All but the last, if its process was ended in the middle of it."""
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("command", choices=("test", "bench"))
    add("--device", default="cuda:0")
    add("--setup", help="module:function, called in each process, as to register a device")
    add("--jobs", nargs="+", help="names from the table")
    add("--scale", type=float, default=1.0, help="about how many times the standard data")
    add("--compile", action=argparse.BooleanOptionalAction, default=True, help="before timing")
    add("--patience", type=float, default=1.0, help="how many times the time limits")
    add("--folder", type=lambda text: Path(text).resolve(), default="bench-output")
    options, extra = parser.parse_known_args(arguments)
    if extra and options.command == "bench":
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    (options.folder / "gpu").mkdir(parents=True, exist_ok=True)
    os.environ["TORCHCUBED_CACHE_DIR"] = str(options.folder / "kernels" / "torchcubed")
    return options, extra


def main(arguments: list[str]) -> int:
    options, extra = _parse(arguments)
    passed = test(options, extra) if options.command == "test" else bench(options).passed
    out = options.folder / "gpu"
    sections = [path for path in (out / "tests.md", out / "jobs.md") if path.exists()]
    report = "\n".join(
        f"{path.read_text()}\nWritten {time.ctime(path.stat().st_mtime)}.\n" for path in sections
    )
    (out / "report.md").write_text(report)
    print(f"\n{report}\nThis report is {out / 'report.md'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
