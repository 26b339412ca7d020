"""Containers, imitated by the files that Linux gives them on a host of 64 cores and 512 GB."""

import os
from types import SimpleNamespace

import cubed
import numpy as np
import psutil
import pytest

from torchcubed.devices import limits
from torchcubed.runtime import execution

GB = 10**9
V2 = "30 25 0:26 {top} /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = (
    "31 25 0:27 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 25 0:28 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "33 25 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
)
IN_V1 = "4:memory:{0}\n3:cpu,cpuacct:{0}\n2:cpuset:/\n0::/"


@pytest.fixture
def container(tmp_path, monkeypatch):
    host = SimpleNamespace(total=512 * GB, available=400 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(limits, "_ROOT", root := tmp_path / "root")

    def enter(memberships, mounts, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        files |= {"proc/self/cgroup": memberships, "proc/self/mountinfo": mounts}
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")

    return enter


@pytest.mark.parametrize(
    ("memberships", "mounts", "files", "expected"),
    [
        ("", "", {}, (64, 512, 400)),
        (
            "0::/",
            V2.format(top="/"),
            {"cpu.max": "max 100000", "memory.max": "max"},
            (64, 512, 400),
        ),
        (
            "0::/",
            V2.format(top="/"),
            {
                "cpu.max": "250000 100000",
                "memory.max": 16 * GB,
                "memory.current": 9 * GB,
                "memory.stat": f"anon {4 * GB}\ninactive_file {3 * GB}\nactive_file {2 * GB}",
            },
            (3, 16, 12),
        ),
        (
            "0::/job/step/task",
            V2.format(top="/"),
            {
                "job/cpu.max": "400000 100000",
                "job/step/task/cpu.max": "800000 100000",
                "job/memory.max": 32 * GB,
                "job/memory.current": 30 * GB,
                "job/step/memory.high": 8 * GB,
                "other/memory.max": GB,
            },
            (4, 8, 2),
        ),
        (
            IN_V1.format("/docker/a/inner"),
            V1.format(top="/docker/a"),
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 50_000,
                "cpu,cpuacct/cpu.cfs_period_us": 100_000,
                "memory/memory.limit_in_bytes": 16 * GB,
                "memory/inner/memory.limit_in_bytes": 6 * GB,
                "memory/inner/memory.usage_in_bytes": 3 * GB,
                "memory/inner/memory.stat": f"total_inactive_file {GB}",
            },
            (1, 6, 4),
        ),
        (
            IN_V1.format("/"),
            V1.format(top="/"),
            {
                "cpu,cpuacct/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/cpu.cfs_period_us": 100_000,
                "memory/memory.limit_in_bytes": 2**63 - 4096,
            },
            (64, 512, 400),
        ),
    ],
    ids=["none", "v2 unlimited", "v2", "v2 nested", "v1 nested", "v1 unlimited"],
)
def test_limits(container, memberships, mounts, files, expected):
    container(memberships, mounts, files)
    found = limits.core_count(), limits.total_memory() / GB, limits.available_memory() / GB
    assert found == expected


@pytest.mark.parametrize(("quota", "workers"), [("max 100000", 7), ("400000 100000", 4)])
def test_a_job_stays_within_its_container(container, make_spec, mocker, quota, workers):
    container("0::/", V2.format(top="/"), {"memory.max": 16 * GB, "cpu.max": quota})
    shared = mocker.spy(execution, "share_memory")
    y = cubed.arange(40, chunks=4, spec=make_spec(allowed_mem="2GB")) + 1
    np.testing.assert_array_equal(y.compute(), np.arange(1, 41))
    assert shared.call_args.args[-1] == workers
    assert 0 < sum(shared.spy_return.resident_bytes.values()) <= 6 * GB
    with pytest.raises(ValueError, match=r"container's memory limit \(16.0 GB\)"):
        y.compute(max_workers=9)
