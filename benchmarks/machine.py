"""The machine under test, and fresh processes on it."""

import multiprocessing
import os
import platform
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
# Cubed refuses to start if its workers could together use more than the machine has.
ALLOWED_MEM = min(2_000_000_000, psutil.virtual_memory().total // CORES)


def describe() -> str:
    versions = []
    for package in ("torch", "cubed", "zarr", "numpy", "dask", "xarray"):
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    return f"{CORES} cores of {_processor()}; Python {platform.python_version()}, " + ", ".join(
        versions
    )


def _processor() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.machine()


def in_fresh_process(function: Callable[..., Any], *args: Any, kernel_cache: Path) -> Any:
    """Call `function` in a new interpreter that keeps all its compiled code in `kernel_cache`."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _use_kernel_cache, (kernel_cache,)) as process:
        return process.submit(function, *args).result()


def _use_kernel_cache(folder: Path) -> None:
    os.environ["TORCHCUBED_CACHE_DIR"] = str(folder / "torchcubed")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")


def resident_megabytes(field: str) -> float:
    """Resident memory now (VmRSS), or the most since the process started (VmHWM)."""
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6
