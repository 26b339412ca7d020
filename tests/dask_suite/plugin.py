"""Gives Dask's tests `torchcubed.lazy`, and counts the test functions that hold.

Only functions whose sole check is `assert_eq` run: the others look at graphs, names or messages.
One that passes without comparing a lazy array ran on Dask alone, and is not counted.
"""

import inspect
import random
import re
from collections import defaultdict

import dask.array
import numpy as np
import pytest

from torchcubed import lazy
from torchcubed.lazy.dispatch.results import as_numpy, computed, lazies_in

_OTHER_CHECKS = re.compile(r"\bassert\b|raises|warns|catch_warnings|\.dask\b|_meta\b|__dask")
_GOAL = 0.8
_failures, _compared, _running = {}, set(), [None]


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="run at most so many cases of each function")


def assert_eq(a, b, check_dtype=True, rtol=1e-5, atol=1e-8, **_):
    if any(True for _ in lazies_in([a, b])):
        _compared.add(_running[0])
    a, b = map(np.asanyarray, computed([a, b], as_numpy))
    assert a.shape == b.shape, f"shapes {a.shape} and {b.shape}"
    assert a.dtype == b.dtype or not check_dtype, f"dtypes {a.dtype} and {b.dtype}"
    if a.dtype.kind in "fc":
        np.testing.assert_allclose(a, b, rtol, atol)
    else:
        np.testing.assert_array_equal(a, b)
    return True


def _ours(name, value):
    """What takes the place of a name that a module of tests has imported."""
    if name == "assert_eq":
        return assert_eq
    if value is dask.array:
        return lazy
    for chapter in ("", "fft", "linalg", "random"):
        theirs, ours = (getattr(each, chapter) if chapter else each for each in (dask.array, lazy))
        if value is getattr(theirs, name, object()) and name in {*ours.__all__} - {"Array"}:
            return getattr(ours, name)
    return value


def _function_of(item):
    return f"{item.path.stem}::{item.originalname}"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    for module in {item.module for item in items}:
        vars(module).update({name: _ours(name, value) for name, value in vars(module).items()})
    cases = defaultdict(list)
    for item in items:
        if not any(item.get_closest_marker(name) for name in ("skip", "xfail")):
            cases[_function_of(item)].append(item)
    items.clear()
    for each in cases.values():
        source = inspect.getsource(each[0].function)
        if "assert_eq(" in source and not _OTHER_CHECKS.search(source):
            count = min(config.getoption("cases") or len(each), len(each))
            items += random.Random(0).sample(each, count)


def pytest_runtest_setup(item):
    _running[0] = _function_of(item)


def pytest_runtest_makereport(item, call):
    if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
        _failures.setdefault(_function_of(item), " ".join(call.excinfo.exconly().split())[:120])


def _share():
    return len(_compared - _failures.keys()), len(_compared | _failures.keys())


def pytest_terminal_summary(terminalreporter):
    for name, reason in _failures.items():
        terminalreporter.write_line(f"{name}: {reason}")
    terminalreporter.write_line("{} of {} test functions hold".format(*_share()))


def pytest_sessionfinish(session, exitstatus):
    held, counted = _share()
    if exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        session.exitstatus = int(not held or held < _GOAL * counted)
