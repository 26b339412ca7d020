"""Runs the tests that take `lazy_spec` on a device, and watches each of their tasks.

python -m pytest -p tests.devices.plugin --device sim --one-in 8 tests/lazy
"""

import json
import os
import re
import zlib
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest

import torchcubed
from tests.devices import simulated
from tests.devices.simulated_mps import as_mps
from tests.devices.watch import is_a_lack, metering, watching

# torch-xla asks Google Cloud's metadata server about the machine unless told not to.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Lines of the census that xarray cannot answer without these, which a GPU machine may lack.
_NEEDS = {"bottleneck": "[bf]fill|interpolate_na|rank", "cftime": "noleap|bounds|calendar"}
# The tests that cannot pass on a type of device, and why.
_FAILING = {
    "xla": {
        r"test_ranges_equal_numpys_to_the_bit.*float(32|64)": "XLA rounds a * b + c once",
        r"test_torchs_lines.*F\.gelu": "XLA's erf differs from torch's in the last bit",
        "test_reductions_of_one_array_take_one": "XLA lacks fmax, so graphs are cut anew",
        "test_errors_in_a_task_do_too": "XLA does not check the indices of a user's Embedding",
    },
    "sim": {
        "test_autocast$": "the simulated devices have no autocast",
        "test_in_other_processes$": "the simulated devices exist only in this process",
    },
}


def pytest_addoption(parser):
    parser.addoption("--device", required=True, help="sim, xla, cuda or one device of those")
    parser.addoption("--as-mps", action="store_true", help="give sim the limits of Apple's GPU")
    parser.addoption("--one-in", type=int, default=1, help="run a fixed sample of the lazy tests")
    parser.addoption("--outcomes", type=Path, help="a file that gets a line as each test ends")


def pytest_configure(config):
    if config.getoption("device").startswith("sim"):
        simulated.register()
    if config.getoption("as_mps"):
        (stack := ExitStack()).enter_context(as_mps())
        config.add_cleanup(stack.close)
    if (path := config.getoption("outcomes")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Outcomes(path))


def pytest_collection_modifyitems(config, items):
    every = config.getoption("one_in")

    def is_wanted(item):
        if item.path.parent.name in ("gpu", "xla"):
            return True
        return "lazy_spec" in item.fixturenames and not zlib.crc32(item.name.encode()) % every

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
    for pattern, reason in _FAILING.get(config.getoption("device").partition(":")[0], {}).items():
        for item in items:
            if re.match(pattern, item.name):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
    for module in (name for name in _NEEDS if not find_spec(name)):
        for item in items:
            if item.path.name == "test_census.py" and re.search(_NEEDS[module], item.name):
                item.add_marker(pytest.mark.skip(f"it needs {module}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if "lazy_spec" not in item.fixturenames:
        return (yield)
    device, reported = item.config.getoption("device"), torchcubed.Report.fallbacks.fget

    def unexpected(report):
        """The tests allow no fallback, and don't know what the device lacks."""
        return [each for each in reported(report) if not is_a_lack(each.reason, device)]

    with pytest.MonkeyPatch.context() as patch, watching(device), metering():
        patch.setattr(torchcubed.Report, "fallbacks", property(unexpected))
        return (yield)


class _Outcomes:
    """What has been written survives a run that is ended for taking too long."""

    def __init__(self, path):
        self._path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._write(report)

    def pytest_collectreport(self, report):
        if report.failed:
            self._write(report)

    def _write(self, report):
        crash = getattr(report.longrepr, "reprcrash", None)
        cause = crash.message if crash else report.longreprtext[-300:]
        with self._path.open("a") as file:
            print(json.dumps([report.nodeid, report.outcome, cause]), file=file)
