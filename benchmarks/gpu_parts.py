"""One part of the GPU benchmark, in a process that may be ended at any moment.

So each finding is a line in the part's file, written as soon as it is known.
"""

import json
import math
import os
import pickle
import pkgutil
import shutil
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import gpu_jobs
from benchmarks.field_jobs import FieldJob
from benchmarks.timing import Runner, time_jobs

_OURS, _DASK = "benchmarks.gpu_jobs:run_torchcubed", "benchmarks.gpu_jobs:run_dask"


def run(part: str, names: list[str], options: dict[str, Any]) -> None:
    folder = Path(options["folder"])
    if options["setup"]:
        pkgutil.resolve_name(options["setup"])()

    def note(name: str, finding: Any) -> None:
        with (folder / "gpu" / f"{part}.jsonl").open("a") as file:
            print(json.dumps([name, finding]), file=file)

    if part == "device":
        note("link", link(options["device"], options["scale"]))
    for name in names:
        try:
            note(name, _one(part, name, folder, options))
        except Exception:
            traceback.print_exc()
            note(name, math.nan)


def _one(part: str, name: str, folder: Path, options: dict[str, Any]) -> float:
    path = folder / "gpu" / f"{name}.job"
    if part == "inputs":
        path.write_bytes(pickle.dumps(gpu_jobs.prepare(name, options["scale"], folder)))
        return 0
    job = replace(pickle.loads(path.read_bytes()), scratch=folder / "scratch" / str(os.getpid()))
    if part == "kernels":
        for device in (options["device"], "cpu"):
            job.reset()
            gpu_jobs.run_torchcubed(job, device=device, compile=options["compile"])
        shutil.rmtree(job.scratch)
        return 0
    runners = {
        "device": Runner(part, _OURS, {"device": options["device"]}),
        "cpu": Runner(part, _OURS, {"device": "cpu"}),
        "dask": Runner(part, _DASK, warm_up="tiny" if isinstance(job, FieldJob) else "job"),
        "cupy": Runner(part, _DASK, {"on_gpu": True}),
    }
    return time_jobs(runners[part], [job], 1, folder)[0]


def link(name: str, scale: float) -> tuple[str, float]:
    """The device's name, and the best bytes a second of a plain copy to it."""
    import torch

    device = torch.device(name)
    on_gpu, nbytes = device.type == "cuda", max(1 << 16, int(min(scale, 1) * (1 << 28)))
    source = torch.ones(nbytes, dtype=torch.uint8, pin_memory=on_gpu)
    target = torch.empty(nbytes, dtype=torch.uint8, device=device)

    def seconds() -> float:
        start = time.perf_counter()
        target.copy_(source)  # which returns when the bytes have arrived
        return time.perf_counter() - start

    best = min(seconds() for _ in range(5))
    return torch.cuda.get_device_name(device) if on_gpu else name, nbytes / best


if __name__ == "__main__":
    run(*json.loads(sys.argv[1]))
