"""Answers that must not depend on the chunks or the dtype."""

import cubed
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support import random
from torchcubed.kernels import evaluate
from torchcubed.lazy import reductions as lazy


@pytest.fixture
def chunked(lazy_spec):
    spec = lazy_spec()
    return lambda values, chunks: cubed.from_array(np.asarray(values), chunks=chunks, spec=spec)


def test_means_of_booleans_and_integers_are_floats(chunked):
    assert float(lazy.mean(chunked([True, False, False, False], 2))) == 0.25
    assert float(lazy.nanmean(chunked(np.int8([0, 1, 1, 1]), 2))) == 0.75


@pytest.mark.parametrize("chunks", [1, 2, 4])
def test_opposite_infinities_are_not_skipped_as_gaps(chunked, chunks):
    x = chunked([np.inf, 1, -np.inf, np.nan], chunks)
    assert np.isnan(cubed.compute(lazy.nanmean(x), lazy.nansum(x), lazy.nanstd(x))).all()


@pytest.mark.parametrize(("dtype", "mean"), [("float32", 1e7), ("float64", 1e14)])
def test_a_deviation_keeps_its_digits_under_a_large_mean(chunked, dtype, mean):
    v = (np.random.default_rng(0).normal(size=(300, 4)) + mean).astype(dtype)
    v[:120, 0] = np.nan
    x, small = chunked(v, (70, 4)), v.astype("float64") - mean
    plain, skipping = cubed.compute(lazy.std(x, 0), lazy.nanstd(x, 0, ddof=1))
    assert_allclose(plain, small.std(0), 10 * np.finfo(dtype).eps)
    assert_allclose(skipping, np.nanstd(small, 0, ddof=1), 10 * np.finfo(dtype).eps)


def test_the_first_of_equal_values_wins_across_chunks(chunked):
    assert int(lazy.argmax(chunked([[0, 0, 7], [7, 0, 0]], (2, 2)))) == 2


def test_reductions_of_one_array_take_one_evaluation_for_each_chunk(chunked, monkeypatch):
    sizes, run_call = [], evaluate.run_call

    def counting(call):
        sizes.extend(tensor.numel() for tensor in call.inputs)
        return run_call(call)

    monkeypatch.setattr(evaluate, "run_call", counting)
    x = chunked(random((40, 7)), (10, 7))
    cubed.compute(lazy.nanmean(x, 0), lazy.nanstd(x, 0), lazy.nanmax(x, 0))
    assert sum(size for size in sizes if size > 7) == x.size


def test_what_only_the_values_can_show_is_still_an_error(chunked):
    with pytest.raises(ValueError, match="All-NaN slice"):
        lazy.nanargmax(chunked([np.nan, np.nan], 1)).compute()
    with pytest.raises(ZeroDivisionError, match="Weights sum to zero"):
        lazy.average(chunked([1, 2], 1), weights=[1, -1]).compute()
    with pytest.raises(ValueError, match="not finite"):
        lazy.histogram(chunked([1, np.nan], 1))[0].compute()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_on_and_beside_the_edges_fall_in_numpys_bins(chunked, dtype):
    edges = np.histogram_bin_edges(np.zeros(1, dtype), 997, (0.1, 7.3))
    beside = [np.nextafter(edges, edges.dtype.type(way)) for way in (-np.inf, np.inf)]
    v = np.concatenate([edges, *beside, [np.nan, np.inf, -np.inf]], dtype=dtype)
    counts = lazy.histogram(chunked(v, 1000), 997, (0.1, 7.3))[0]
    assert counts.compute().tolist() == np.histogram(v, edges)[0].tolist()


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("dtype", ["f4", "f8", "u2", "i1"])
def test_quantiles_of_many_short_lanes(chunked, dtype):
    random = np.random.default_rng(0)
    v = random.uniform(0, 99, (6, 12_001)).astype(dtype)
    if v.dtype.kind == "f":
        v[:, 6000:][random.random((6, 6001)) < 0.4] = np.nan
    x, some = chunked(v, v.shape), slice(None, None, 40)
    for name, arguments in [("nanmedian", ()), ("median", ()), ("nanquantile", ([0, 0.3, 1],))]:
        found, wanted = (getattr(np, name)(each, *arguments, axis=0) for each in (x, v[:, some]))
        np.testing.assert_allclose(found.compute()[..., some], wanted, 1e-6, strict=True)


@pytest.mark.parametrize("length", [*range(1, 35), 255, 256])
def test_every_rank_of_lanes_that_lie_side_by_side(chunked, length):
    v = random((length, 600))
    v[1:][v[1:] < 0.2], v[v > 0.95] = np.nan, np.inf
    q = np.linspace(0, 1, length)
    found = lazy.nanquantile(chunked(v, v.shape), q, 0, method="nearest").compute()
    np.testing.assert_array_equal(found, np.nanquantile(v, q, 0, method="nearest"))


def test_a_quantile_counts_the_numbers_of_each_lane(chunked):
    v = np.where(np.tri(27, dtype=bool), random((27, 27)), np.nan)
    assert_allclose(lazy.nanquantile(chunked(v, 9), 0.9, 1), np.nanquantile(v, 0.9, 1), 1e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_nanquantile_of_nothing_has_numpys_shape(axis, lazy_spec):
    values = np.empty((0, 3))
    got = np.nanquantile(cubed.asarray(values, spec=lazy_spec()), [0.2, 0.5], axis=axis)
    np.testing.assert_array_equal(got, np.nanquantile(values, [0.2, 0.5], axis=axis), strict=True)
