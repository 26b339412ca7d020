"""Fits Cubed's own tests to a run on one machine, and lists those that are expected to fail."""

import numpy as np
import numpy_groupies
import pytest

# Clusters have tests of their own here, which keep them on the loopback interface.
LOCAL_EXECUTORS = {"single-threaded", "threads", "processes"}
EXPECTED_FAILURES = {}

try:
    numpy_groupies.aggregate(np.empty(0, int), np.empty((1, 0)), axis=1, size=1)
except ValueError:
    EXPECTED_FAILURES["test_groupby_blockwise_axis1"] = (
        "fails on NumPy too: this numpy-groupies refuses the test's chunk that has no labels"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes minutes")
    config.addinivalue_line("markers", "cloud: needs an account with a cloud provider")


def pytest_collection_modifyitems(config, items):
    remote = [item for item in items if item.get_closest_marker("cloud") or _uses_cluster(item)]
    config.hook.pytest_deselected(items=remote)
    items[:] = [item for item in items if item not in remote]
    for item in items:
        if reason := EXPECTED_FAILURES.get(item.name, EXPECTED_FAILURES.get(item.originalname)):
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))


def _uses_cluster(item):
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    executors = [value for value in parameters.values() if hasattr(value, "execute_dag")]
    return any(executor.name not in LOCAL_EXECUTORS for executor in executors)
