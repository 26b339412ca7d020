"""Graphs as Triton kernels, with no GPU. TORCHCUBED_LONG_TESTS=1 takes every job and dtype."""

import json
import os
import subprocess
import sys

import pytest

from tests.devices.triton_runs import CHOSEN_WORKLOADS, JOBS, KINDS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only"),
]


def run(folder, *commands):
    caches = {
        "TORCHINDUCTOR_CACHE_DIR": folder / commands[0],
        "TRITON_CACHE_DIR": folder / "triton",
    }
    arguments = [sys.executable, "-m", "tests.devices.triton_runs", *commands, folder]
    done = subprocess.run(arguments, env=os.environ | caches, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_kernels_are_right_in_the_interpreter_and_build_for_sm_90(tmp_path):
    """One test, because each process spends seconds on importing the compiler."""
    found = run(tmp_path, "workloads", "jobs", "kinds", "ufuncs")
    assert list(found["workloads"]) == CHOSEN_WORKLOADS
    for name, result in found["workloads"].items():
        assert result["kernels"] and result["error"] < 1e-5, name
    assert found["workloads"]["haversine"]["kernels"] == 1
    assert all(found["jobs"][name] for name in JOBS if name != "time-series"), found["jobs"]
    assert list(found["kinds"]) == KINDS and all(found["kinds"].values()), found["kinds"]
    assert found["ufuncs"] == {}

    found = run(tmp_path, "build", "served")
    assert len(found["build"]) > len(JOBS) + len(CHOSEN_WORKLOADS)
    assert all(each["target"].startswith("sm_90") and each["bytes"] for each in found["build"])

    # A kernel serves only the sizes that it was tuned for.
    small, large, reduction = found["served"]
    assert small == reduction == [50, 100]
    assert large == [50, 100, 5000]  # beyond which 32 bits cannot index
