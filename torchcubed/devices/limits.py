"""The cores and memory that this process may use: in a container, far less than the host has."""

import math
import os
import re
import sys
import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_ROOT = Path("/")


class _MemoryFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    cache_statistics: tuple[str, ...]  # cached files, which the kernel drops before it kills


_MEMORY_FILES = {
    1: _MemoryFiles(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
    2: _MemoryFiles(
        ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file")
    ),
}
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def peak_memory() -> int | None:
    """The most that this process has held in memory, where the system says."""
    if sys.platform == "linux":
        # `getrusage` would start from the peak of the process that spawned this one.
        found = re.search(rb"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_bytes())
        return int(found[1]) * 1024 if found else None
    if sys.platform == "darwin":
        import resource  # which Windows lacks

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


def core_count() -> int:
    """The cores in this process's affinity, or fewer if a cgroup gives it the time of fewer."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([cores, *_quotas(_ROOT, _second())])


def _second() -> int:
    """Limits are read at most once a second, as a small job asks for them several times."""
    return int(time.monotonic())


@lru_cache(maxsize=1)
def _quotas(root: Path, second: int) -> list[int]:
    found = []
    for version, folder in _cgroups(root, "cpu"):
        words = [word for name in _QUOTA_FILES[version] for word in _read(folder / name).split()]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            found.append(math.ceil(int(words[0]) / int(words[1])))
    return found


def total_memory() -> int:
    return min(
        [
            psutil.virtual_memory().total,
            *(limit for limit, _, _ in _memory_limits(_ROOT, _second())),
        ]
    )


def usable_memory() -> int:
    """`total_memory`, or less under `ulimit -v` or `ulimit -d`, as batch systems set them."""
    if sys.platform == "win32":
        return total_memory()
    import resource  # which Windows lacks

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min([total_memory(), *(each for each in limits if each != resource.RLIM_INFINITY)])


def available_memory() -> int:
    """What can still be allocated without swapping, or being killed by a cgroup."""
    host = psutil.virtual_memory()
    available = host.available
    for limit, files, folder in _memory_limits(_ROOT, _second()):
        if limit < host.total:
            words = _read(folder / "memory.stat").split()
            statistics = dict(zip(words[::2], words[1::2], strict=False))
            cached = sum(int(statistics.get(name, 0)) for name in files.cache_statistics)
            used = max(0, int(_read(folder / files.usage) or 0) - cached)
            available = min(available, max(0, limit - used))
    return available


@lru_cache(maxsize=1)
def _memory_limits(root: Path, second: int) -> list[tuple[int, _MemoryFiles, Path]]:
    return [
        (int(text), _MEMORY_FILES[version], folder)
        for version, folder in _cgroups(root, "memory")
        for name in _MEMORY_FILES[version].limits
        if (text := _read(folder / name)).isdigit()
    ]


def _cgroups(root: Path, controller: str) -> list[tuple[int, Path]]:
    """The version and folder of this process's cgroup and of its ancestors, whose limits apply."""
    found = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        version, path = 1 if controllers else 2, PurePosixPath(name)
        for top, mount_point in _mounts(root, version, controller):
            # A container's mount shows only its own part of the tree.
            is_inside = path.is_relative_to(top) and ".." not in path.parts
            inner = path.relative_to(top) if is_inside else PurePosixPath()
            found += [(version, mount_point / each) for each in (inner, *inner.parents)]
    return found


def _mounts(root: Path, version: int, controller: str) -> Iterator[tuple[str, Path]]:
    """Each cgroup that is mounted, and where."""
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if filesystem[:1] == ["cgroup2" if version == 2 else "cgroup"] and (
            version == 2 or controller in filesystem[-1].split(",")
        ):
            yield _unescaped(mount[3]), root / _unescaped(mount[4]).lstrip("/")


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:  # not Linux, or a cgroup without this controller
        return ""
