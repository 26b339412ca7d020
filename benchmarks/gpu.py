"""How much of the link to a GPU a streaming job uses. Its logic has been run only on a CPU."""

import time
from dataclasses import replace
from importlib.util import find_spec

import torch

from benchmarks.jobs import prepare
from benchmarks.results import Cell, Results, Target
from benchmarks.settings import Settings
from benchmarks.timing import DASK, TORCHCUBED, best_times
from benchmarks.workloads import WORKLOADS, Layout

GIGABYTE = 1e9
# Every input byte goes up, and next to nothing comes back.
STREAMING = WORKLOADS["quadratic-means"].with_layout(Layout((100, 1, 1), (32, 512, 512)))


def measure(settings: Settings, device: str = "cuda:0") -> Results:
    on_gpu = torch.device(device).type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise SystemExit(f"No CUDA GPU is visible to torch {torch.__version__}")
    job = prepare(STREAMING.scaled(settings.scale), "raw", settings.folder)
    runners = [replace(TORCHCUBED, label=f"torchcubed, {device}", options={"device": device})]
    if on_gpu:
        runners.append(replace(TORCHCUBED, label="torchcubed, cpu"))
        if all(map(find_spec, ("cupy", "dask", "threadpoolctl"))):
            # CuPy compiles its kernels on first use.
            options = {"on_gpu": True}
            runners.append(replace(DASK, label="Dask with CuPy", options=options, warm_up="job"))
    link = upload_bandwidth(torch.device(device))
    rows: list[list[Cell]] = []
    for runner in runners:
        (seconds,) = best_times(runner, [job], settings.repeats, settings.folder)
        rate = job.workload.nbytes / seconds
        rows.append([runner.label, seconds, rate / GIGABYTE, rate / link])
    return Results(
        "Streaming to a device",
        f"{job}, over {job.workload.nbytes / GIGABYTE:.3g} GB in the page cache, warm. A plain "
        f"copy to {torch.cuda.get_device_name(device) if on_gpu else device}, from pinned memory "
        f"on a GPU, reaches {link / GIGABYTE:.1f} GB/s.",
        ["Runner", "Seconds", "GB/s", "Share of the plain copy"],
        rows,
        [Target(f"Share of the bandwidth to {device}", rows[0][-1], "at least", 0.8)],
    )


def upload_bandwidth(device: torch.device, nbytes: int = 1 << 28, copies: int = 5) -> float:
    """The best bytes a second from host memory to `device`."""
    source = torch.ones(nbytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target = torch.empty(nbytes, dtype=torch.uint8, device=device)

    def seconds() -> float:
        start = time.perf_counter()
        # A blocking copy returns when the bytes have arrived.
        target.copy_(source)
        return time.perf_counter() - start

    return nbytes / min(seconds() for _ in range(copies))
