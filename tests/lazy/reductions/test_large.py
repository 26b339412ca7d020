"""Lanes, tables and results that are larger than a task's memory."""

import cubed
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import torchcubed
from torchcubed.lazy import reductions as lazy

rng = np.random.default_rng(0)


def values(shape, dtype):
    """With ties, both signs, and any gaps that the dtype can have."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        found = np.round(rng.normal(size=shape) * 100, 1).astype(dtype)
        for special in (np.nan, -np.nan, np.inf, -np.inf, -0.0):
            found[rng.random(shape) < 0.01] = special
        return found
    return rng.integers(-(2**62), 2**62, 500).astype(dtype)[rng.integers(500, size=shape)]


def computed(*arrays):
    report = torchcubed.Report()
    found = cubed.compute(*arrays, callbacks=[report])
    assert not report.fallbacks or any(x.dtype.kind in "mM" for x in arrays)
    return list(map(np.asarray, found))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint64", "m8[s]"])
def test_quantiles_of_an_array_larger_than_memory_are_exact(lazy_spec, dtype):
    v = values((2, 150, 200), dtype)
    x = cubed.asarray(v, chunks=(1, 20, 200), spec=lazy_spec(allowed_mem="140kB"))
    q = [0.1, 0.5, 0.777]
    median, picked = computed(lazy.nanmedian(x), lazy.nanquantile(x, q, (1, 2), method="nearest"))
    assert_array_equal(median, np.nanmedian(v), strict=True)
    assert_array_equal(picked, np.nanquantile(v, q, (1, 2), method="nearest"), strict=True)


def test_a_gap_spoils_only_its_own_long_lane(lazy_spec):
    v = rng.normal(size=(20_000, 3)).astype("float32")
    v[77, 1] = v[:, 2] = np.nan
    x = cubed.asarray(v, chunks=(3000, 3), spec=lazy_spec(allowed_mem="300kB"))
    plain, skipping = computed(lazy.percentile(x, 90, 0, keepdims=True), lazy.nanmedian(x, 0))
    assert_allclose(plain, np.percentile(v, 90, 0, keepdims=True), 1e-6, strict=True)
    assert_array_equal(skipping, [*np.nanmedian(v[:, :2], 0), np.nan])


@pytest.mark.parametrize(
    ("shape", "dtype", "descending"),
    [((20_011,), "float32", False), ((9_000, 2), "float64", True), ((13_000,), "M8[s]", False)],
)
def test_sorting_a_lane_larger_than_memory(lazy_spec, shape, dtype, descending):
    v = values(shape, dtype)
    x = cubed.asarray(v, chunks=3000, spec=lazy_spec(allowed_mem="450kB"))
    ranks = np.unique(v, return_inverse=True)[1].reshape(shape)
    order = np.argsort(-ranks if descending else ranks, 0, stable=True)
    found = computed(*(f(x, 0, descending=descending) for f in (lazy.sort, lazy.argsort)))
    assert_array_equal(found[0], np.take_along_axis(v, order, 0), strict=True)
    assert_array_equal(found[1], order, strict=True)


def test_a_lane_too_long_even_for_that_is_refused_with_what_would_do(make_spec):
    with pytest.raises(ValueError, match=r"sort cannot order 10,000,000 .* allow 3\.9 MB"):
        lazy.sort(cubed.ones(10**7, dtype="f4", chunks=10**4, spec=make_spec(allowed_mem="1MB")))
    lazy.sort(cubed.ones(10**7, dtype="f4", chunks=10**4, spec=make_spec(allowed_mem="3.9MB")))


def test_unique_when_nearly_all_values_are_distinct(lazy_spec):
    v = values((60, 100), "float64")
    x = cubed.asarray(v, chunks=(20, 100), spec=lazy_spec(allowed_mem="300kB"))
    found = computed(*lazy.unique_all(x), *lazy.unique(x, return_counts=True))
    expected = (*np.unique_all(v), *np.unique(v, return_counts=True))
    for ours, right in zip(found, expected, strict=True):
        assert_array_equal(ours, right, strict=True)


def test_tables_and_totals_larger_than_memory(lazy_spec):
    spec, table, v = lazy_spec(allowed_mem="1MB"), np.arange(0, 30_000, 2), values(500, "uint16")
    lazy_table, x = (cubed.asarray(each, chunks=4000, spec=spec) for each in (table, v))
    found = computed(lazy.searchsorted(lazy_table, x), lazy.isin(x, lazy_table), lazy.bincount(x))
    expected = np.searchsorted(table, v), np.isin(v, table), np.bincount(v)
    for ours, right in zip(found, expected, strict=True):
        assert_array_equal(ours, right, strict=True)


def test_a_state_that_outgrows_its_chunk_is_cut(lazy_spec):
    v = rng.integers(100, size=(3, 20_000)).astype("int8")
    x = cubed.asarray(v, chunks=(1, 20_000), spec=lazy_spec(allowed_mem="1MB"))
    deviation, largest = computed(lazy.std(x, 0), lazy.argtopk(x, 2, 0))
    assert_allclose(deviation, v.std(0))
    assert_array_equal(largest, np.argsort(-v, 0, stable=True)[:2])
