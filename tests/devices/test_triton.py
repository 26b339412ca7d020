"""The benchmark's graphs as Triton kernels, with no GPU."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.workloads import WORKLOADS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")


def run(command, folder):
    caches = {"TORCHINDUCTOR_CACHE_DIR": folder / command, "TRITON_CACHE_DIR": folder / "triton"}
    arguments = [sys.executable, "-m", "tests.devices.triton_stand_in", command, folder]
    done = subprocess.run(arguments, env=os.environ | caches, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_the_benchmarks_graphs_are_right_in_the_interpreter_and_build_for_sm_90(tmp_path):
    found = run("interpret", tmp_path)
    assert found["workloads"].keys() == WORKLOADS.keys()
    for name, result in found["workloads"].items():
        assert result["kernels"] and result["error"] < 1e-5, name
    assert found["workloads"]["haversine"]["kernels"] == 1
    assert found["serves"] == [64, 1 << 15]

    built = run("build", tmp_path)
    assert len(built) >= len(WORKLOADS)
    assert all(kernel["target"].startswith("sm_90") and kernel["bytes"] for kernel in built)
