"""Records how each of xarray's tests ends, and where its warnings point."""

import importlib
import json
from collections import defaultdict
from pathlib import Path

import numpy as np


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, required=True, help="the file to write")
    parser.addoption("--import-torchcubed", action="store_true")


def pytest_configure(config):
    if config.getoption("import_torchcubed"):
        importlib.import_module("torchcubed")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Outcomes(config.getoption("outcomes")))


def pytest_runtest_setup():
    np.random.seed(0)  # some tests draw weights, and warn only if those happen to be negative


class _Outcomes:
    def __init__(self, path):
        self._path = path
        self._events = defaultdict(set)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._events[report.nodeid].add(f"{report.when} {report.outcome}")

    def pytest_collectreport(self, report):
        if not report.passed:
            self._events[report.nodeid].add(f"collection {report.outcome}")

    def pytest_warning_recorded(self, warning_message, when, nodeid):
        category, file = warning_message.category, warning_message.filename
        # A ResourceWarning lands on whichever test is running when the garbage is collected.
        if when == "runtest" and category is not ResourceWarning:
            self._events[nodeid].add(f"{category.__name__} from {file}")

    def pytest_sessionfinish(self):
        self._path.write_text(json.dumps({k: sorted(v) for k, v in self._events.items()}))
