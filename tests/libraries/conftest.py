"""Sampling the calls, and a closing table of the libraries, their versions and their counts."""

from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.libraries.comparing import WAYS


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, help="run every Nth call of each library")


def pytest_collection_modifyitems(config, items):
    def is_sampled(item):
        place = list(item.module.CALLS).index(item.callspec.params["name"])
        return place % config.getoption("one_in") == 0

    config.hook.pytest_deselected(items=[item for item in items if not is_sampled(item)])
    items[:] = filter(is_sampled, items)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """Some libraries download tables on demand. A call that would do so doesn't belong here."""

    def refuse(*args, **kwargs):
        pytest.fail("a library tried to use the network")

    monkeypatch.setattr("socket.getaddrinfo", refuse)
    monkeypatch.setattr("socket.socket.connect", refuse)


def pytest_terminal_summary(terminalreporter):
    counts = defaultdict(Counter)
    for outcome in ("passed", "xfailed", "failed"):
        for report in terminalreporter.stats.get(outcome, ()):
            library = Path(report.fspath).stem.removeprefix("test_").replace("_", "-")
            way = report.nodeid.rpartition("-")[2].removesuffix("]")
            facts = [("calls", True), *report.user_properties]
            for row in (f"{library} {version(library)}", "total"):
                counts[row].update((name, way) for name, holds in facts if holds)
    columns = ("calls", "lazy on Dask", "lazy here", "use Dask")
    terminalreporter.section(f"counts with each way of opting in: {'/'.join(WAYS)}")
    terminalreporter.line(" " * 26 + "".join(f"{name:>14}" for name in columns))
    for row in sorted(counts, key=lambda row: (row == "total", row)):
        cells = ("/".join(str(counts[row][name, way]) for way in WAYS) for name in columns)
        terminalreporter.line(f"{row:26}" + "".join(f"{cell:>14}" for cell in cells))
