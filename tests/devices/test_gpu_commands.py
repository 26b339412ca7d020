"""`make test-gpu bench-gpu`, rehearsed on a simulated device."""

import json
import re
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks import gpu, gpu_jobs
from benchmarks.time_limits import run_within
from benchmarks.workloads import TINY
from tests.support import LONG, ROOT

ON_SIM = ["--device=sim:0", "--setup=tests.devices.simulated:register", "--patience=10"]


def test_the_time_limits_leave_half_a_minute_of_the_eight():
    assert sum(gpu.SECONDS.values()) <= 450


def test_a_command_that_overruns_is_ended_with_its_children(tmp_path):
    stuck = ["sh", "-c", "sleep 600 & echo $!; wait"]
    assert run_within(1, [stuck, ["sh", "-c", "exit 3"]], tmp_path / "log") == [None, 3]
    child = int((tmp_path / "log").read_text())
    while psutil.pid_exists(child) and psutil.Process(child).status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)


def test_make_goes_on_to_the_benchmarks_when_the_tests_fail(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "$@" >> "$0.log"\ntest "$3" != test\n')
    python.chmod(0o755)
    command = ["make", "test-gpu", "bench-gpu", f"PYTHON={python}", "ARGS="]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode
    calls = (tmp_path / "python.log").read_text().splitlines()
    assert calls[-2:] == ["-m benchmarks.gpu test", "-m benchmarks.gpu bench"]


def test_parts_that_run_out_of_time_are_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHCUBED_CACHE_DIR", "")
    for command in ("test", "bench"):
        assert gpu.main([command, f"--folder={tmp_path}", *ON_SIM, "--patience=0"]) == 1
    report = (tmp_path / "gpu/report.md").read_text()
    assert "None ran; out of time" in report and "| out of time" in report


def rehearse(folder, *arguments):
    command = [sys.executable, "-m", "benchmarks.gpu", *arguments, f"--folder={folder}", *ON_SIM]
    status = subprocess.run(command, cwd=ROOT).returncode
    return status, (folder / "gpu/report.md").read_text()


@pytest.mark.slow
def test_a_sample_of_the_lazy_tests_passes_and_a_failure_is_reported(tmp_path):
    (failing := tmp_path / "gpu/test_fails.py").parent.mkdir()
    failing.write_text("def test_planted():\n    assert 1 == 2\n")
    status, report = rehearse(tmp_path, "test", failing, "--one-in=32", "-k", "not test_values.py")
    counts = re.search(r"(\d+) failed, (\d+) passed", report)
    assert status == 1 and counts[1] == "1" and int(counts[2]) > 20, report
    assert "test_planted" in report and "assert 1 == 2" in report


@pytest.mark.slow
def test_the_benchmarks_fill_their_table(tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text("from numpy import asarray, asarray as asnumpy, ndarray\n")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{tmp_path}")
    names = list(gpu_jobs.NAMES if LONG else gpu_jobs.NAMES[:9])
    _, report = rehearse(tmp_path, "bench", f"--scale={TINY}", "--no-compile", "--jobs", *names)
    jobs = json.loads((tmp_path / "gpu/jobs.json").read_text())
    assert jobs["header"][3:] == ["Dask", "Dask with CuPy"]
    assert [row[0] for row in jobs["rows"]] == names
    cells = [cell for _, *cells in jobs["rows"] for cell in cells]
    blanks = [""] * len(gpu_jobs.WITHOUT_CUPY)
    assert [cell for cell in cells if not isinstance(cell, float)] == blanks, report
    assert all(cell == cell for cell in cells), report
    assert jobs["targets"][0]["value"] > 0 and "but failed" not in report
