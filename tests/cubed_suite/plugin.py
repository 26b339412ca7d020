"""Fits Cubed's own tests to a run on one machine, and lists those that are expected to fail."""

from fnmatch import fnmatchcase

import numpy as np
import numpy_groupies
import pytest

# Clusters have tests of their own here, which keep them on the loopback interface.
LOCAL_EXECUTORS = {"single-threaded", "threads", "processes"}
_SERVED = "asserts that Cubed refuses "
_NEW_OBJECT = "asserts that the result is the operand itself, which an assignment would change"
# By patterns of the tests' names, in which a space stands for each square bracket.
EXPECTED_FAILURES = {
    "test_as_array_fails": _SERVED + "an array of over 1 MB in asarray",
    "test_convert_to_bytes_error 1kb ": _SERVED + "a unit in lower case",
    "test_convert_to_bytes_error 1.1B ": _SERVED + "a size with a fraction of a byte",
    "test_cumulative_sum_unsupported_include_initial": _SERVED + "include_initial",
    "test_index_slice_unsupported_step": _SERVED + "a negative step",
    "test_map_blocks_drop_axis_chunking": _SERVED + "to drop an axis of several chunks",
    "test_multiple_int_array_indexes": _SERVED + "several index arrays",
    "test_qr_chunking": _SERVED + "several chunks of columns",
    "test_regular_chunks": _SERVED + "chunks of uneven lengths",
    "test_roll *-chunks[34]-*": _SERVED + "several shifts of one axis, which NumPy adds up",
    "test_searchsorted_sorter_not_implemented": _SERVED + "a sorter",
    "test_where_scalars": _SERVED + "two scalars in where",
    "test_default_spec_allowed_mem_exceeded*": _SERVED + "a task that fits, as a constant is free",
    "test_clip None-None ": _NEW_OBJECT,
    "test_index_2d_no_op *": _NEW_OBJECT,
    "test_int_array_index_2d_no_op *": _NEW_OBJECT,
    "test_rechunk_same_chunks": _NEW_OBJECT,
    "test_broadcast_to *-shape[123]-*": "asserts chunks of length one along a stretched axis",
    "test_flip *-shape[01345678]-*": "asserts regular chunks, where they are reversed as in Dask",
    "test_index_[12]d_step *": "asserts that chunks are merged again after a slice with a step",
    "test_plan": "asserts that a scalar is an array of the plan",
    "test_quad_means": "asserts equal last bits from two plans that add chunks in different runs",
    "test_qr": "asserts the number of operations",
    "test_rechunk_era5 *": "asserts the stages in which a constant is rechunked",
    "test_rechunk_intermediate": "asserts that a constant is rechunked through a store",
    "test_rechunk_plan_viz": "asserts the stages in which a constant is rechunked",
    "test_unify_chunks_broadcast_2d": "asserts that a task rechunks a constant",
}

try:
    numpy_groupies.aggregate(np.empty(0, int), np.empty((1, 0)), axis=1, size=1)
except ValueError:
    EXPECTED_FAILURES["test_groupby_blockwise_axis1*"] = (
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
        name = item.name.replace("[", " ").replace("]", " ")
        for pattern, reason in EXPECTED_FAILURES.items():
            if fnmatchcase(name, pattern):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))


def _uses_cluster(item):
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    executors = [value for value in parameters.values() if hasattr(value, "execute_dag")]
    return any(executor.name not in LOCAL_EXECUTORS for executor in executors)
