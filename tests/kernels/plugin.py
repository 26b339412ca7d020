"""Runs a sample of the tests that take `lazy_spec` with `compile=True`.

Compiling them all would take hours. So they run in an order that changes with each commit, until
the time is up.

python -m pytest -p tests.kernels.plugin --seconds 60 --sample-seed abc123 tests/lazy
"""

import datetime
import hashlib
import subprocess
import time
from collections import Counter

import pytest

from tests.support import ROOT
from torchcubed.kernels import kernel_table, tiers

# A test with hundreds of graphs compiles for this share of the time, and runs the rest eagerly.
_SHARE_FOR_ONE_TEST = 1 / 8


def pytest_addoption(parser):
    parser.addoption("--sample-seed", help="any text; by default the commit, or else the date")
    parser.addoption("--seconds", type=float, default=180, help="start no test later than this")


def pytest_configure(config):
    config.pluginmanager.register(_Sample(config))


def _commit_or_date():
    if not (ROOT / ".git").exists():
        return datetime.date.today().isoformat()
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True)[:10]


class _Sample:
    def __init__(self, config):
        self._is_worker = hasattr(config, "workerinput")
        self._seed = config.getoption("sample_seed") or _commit_or_date()
        self._seconds = config.getoption("seconds")
        self._end = time.monotonic() + self._seconds
        self._totals = Counter()

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[x for x in items if "lazy_spec" not in x.fixturenames])
        items[:] = sorted(
            (item for item in items if "lazy_spec" in item.fixturenames),
            key=lambda item: hashlib.sha256(f"{self._seed} {item.nodeid}".encode()).digest(),
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self):
        if time.monotonic() > self._end:
            pytest.skip("the sample's time is up")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        end = time.monotonic() + self._seconds * _SHARE_FOR_ONE_TEST
        why_eager, build = tiers.why_eager, kernel_table.Entry.build

        def why_eager_now(*args):
            return "the test's time is up" if time.monotonic() > end else why_eager(*args)

        def counted_build(*args):
            item.user_properties.append(("kernels", 1))  # which xdist sends to the main process
            return build(*args)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tiers, "why_eager", why_eager_now)
            patch.setattr(kernel_table.Entry, "build", counted_build)
            return (yield)

    def pytest_runtest_logreport(self, report):
        if report.when == "call":
            self._totals.update(["tests", *(name for name, _ in report.user_properties)])

    def pytest_sessionfinish(self, session):
        if not (self._is_worker or self._totals["kernels"] or session.exitstatus):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED  # nothing compiled has been tested

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(
            f"{self._totals['tests']} tests built {self._totals['kernels']} kernels, in the order "
            f"of --sample-seed {self._seed}"
        )
