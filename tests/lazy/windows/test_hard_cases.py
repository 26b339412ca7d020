"""Values, chunks and bounds on which a simpler scan or window goes wrong."""

import cubed
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import torchcubed
from torchcubed import lazy


@pytest.fixture
def chunked(lazy_spec):
    spec = lazy_spec()
    return lambda values, chunks: cubed.from_array(np.asarray(values), chunks=chunks, spec=spec)


def test_scans_cross_any_number_of_chunks(chunked):
    v = np.where(np.arange(150) % 140 == 3, np.arange(150.0), np.nan)
    x, backward = chunked(np.arange(150), 2), lazy.push(chunked(v, 2), backward=True)
    assert_array_equal(cubed.cumulative_sum(x).compute(), np.arange(150).cumsum())
    assert_array_equal(backward.compute(), [3] * 4 + [143] * 140 + [np.nan] * 6)


def test_wide_rows_are_scanned_in_one_pass(chunked):
    v = np.random.default_rng(0).integers(0, 99, (7, 1 << 14), "i2")
    x = chunked(v, (3, 1 << 14))
    sums, highest = cubed.compute(np.cumsum(x, 0), lazy.accumulate("maximum", x))
    assert_array_equal(sums, v.cumsum(0))
    assert_array_equal(highest, np.maximum.accumulate(v))


@pytest.mark.parametrize(("shape", "axis"), [((41, 3, 2100), 0), ((30, 41, 40), 1)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_chunks_of_many_rows_go_on_from_their_carry(chunked, shape, axis, dtype):
    random = np.random.default_rng(0)
    v = np.where(random.random(shape) < 0.6, np.nan, random.normal(size=shape)).astype(dtype)
    x, places = chunked(v, tuple(18 if n == 41 else n for n in shape)), np.indices(shape)[axis]
    latest = np.maximum.accumulate(np.where(v == v, places, 0), axis)
    filled = np.take_along_axis(v, latest, axis)
    pairs = [
        (np.nancumsum(x, axis), np.nancumsum(v, axis)),
        (np.cumsum(x > 0, axis), np.cumsum(v > 0, axis)),
        (lazy.accumulate("fmin", x, axis), np.fmin.accumulate(v, axis)),
        (lazy.push(x, axis=axis), filled),
        (lazy.push(x, 2, axis), np.where(places - latest <= 2, filled, np.nan)),
        (lazy.push(np.flip(x, axis), axis=axis, backward=True), np.flip(filled, axis)),
    ]
    for found, (_, wanted) in zip(cubed.compute(*(a for a, _ in pairs)), pairs, strict=True):
        assert_allclose(found, wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize("rows", [9, 10, 37, 50])
def test_any_fold_runs_along_chunks_of_many_narrow_rows(chunked, rows):
    v = np.random.default_rng(0).uniform(0.5, 1.5, (75, 20))
    v[[3, 4, 36, 37, 61], ::3] = np.nan
    x, latest = chunked(v, (rows, 20)), np.where(v == v, np.arange(75)[:, None], 0)
    products, filled = cubed.compute(np.nancumprod(x, 0), lazy.push(x, axis=0))
    assert_allclose(products, np.nancumprod(v, 0), 1e-13)
    assert_array_equal(filled, np.take_along_axis(v, np.maximum.accumulate(latest), 0))


def test_a_product_stays_zero_when_later_factors_overflow(chunked):
    assert_array_equal(np.cumprod(chunked(np.arange(900.0), 300)).compute(), np.zeros(900))


def test_an_infinity_or_a_huge_value_spoils_only_its_own_windows(chunked):
    v = np.ones(60, "f4")
    v[[5, 30]] = np.inf, 1e30
    sums = lazy.rolling(chunked(v, 25), "sum", 11).compute()
    assert_array_equal(sums[10:], sliding_window_view(v, 11).sum(-1))


def test_a_rolling_deviation_is_stable_in_float32(chunked):
    v = (1e6 + np.random.default_rng(0).normal(size=300)).astype("f4")
    found = lazy.rolling(chunked(v, 120), "std", 100).compute()
    assert_allclose(found[99:], sliding_window_view(v.astype("f8"), 100).std(-1), 1e-6)


def test_times_and_strings(chunked):
    times = np.array(["2000-01-01", "NaT", "2000-01-05", "2000-01-09", "2000-02-01"], "M8[D]")
    words, x = np.array(["a", "bc", "d"]), chunked(times, 2)
    pairs = [
        (np.diff(x), np.diff(times)),
        (np.gradient(x), np.gradient(times)),
        (np.cumsum(np.diff(x[2:])), np.cumsum(np.diff(times[2:]))),
        (lazy.push(x), times[[0, 0, 2, 3, 4]]),
        (lazy.accumulate("fmax", x), np.fmax.accumulate(times)),
        (np.pad(x, 3, "reflect"), np.pad(times, 3, "reflect")),
        (np.pad(chunked(words, 2), 2, constant_values="z"), np.pad(words, 2, constant_values="z")),
    ]
    for found, right in pairs:
        assert found.dtype == right.dtype
        assert_array_equal(found.compute(), right)


def test_what_needs_whole_axes(chunked):
    def ends(vector, widths, axis, options):
        vector[: widths[0]] = vector.sum() + options["more"]

    v = np.arange(12).reshape(3, 4)
    x = chunked(v, 2)
    assert_array_equal(np.pad(x, 1, ends, more=2).compute(), np.pad(v, 1, ends, more=2))
    assert_array_equal(lazy.accumulate("subtract", x, 1).compute(), np.subtract.accumulate(v, 1))


def test_long_windows_fit_the_bound_or_are_refused(lazy_spec):
    v = np.random.default_rng(0).random((400, 300))
    x = cubed.from_array(v, chunks=(40, 300), spec=lazy_spec(allowed_mem="1MB", reserved_mem=0))
    results = lazy.rolling(x, "var", 150, 0), np.cumprod(x, 0), lazy.coarsen("mean", x, {0: 200})
    spread, products, means = cubed.compute(*results)
    assert_allclose(spread[149:, :3], sliding_window_view(v[:, :3], 150, 0).var(-1))
    assert_allclose(products, v.cumprod(0))
    assert_allclose(means, v.reshape(2, 200, 300).mean(1))
    with pytest.raises(ValueError, match=r"rolling var needs a window of.*would fit"):
        lazy.rolling(x, "var", (300, 200), (0, 1))


def test_a_halo_may_be_deeper_than_the_last_chunk(chunked):
    x = chunked(np.arange(5.0), 2)
    y = cubed.map_overlap(lambda b: b[2:-2], x, dtype="f8", chunks=x.chunks, depth=2, boundary=0)
    assert_array_equal(y.compute(), np.arange(5.0))


def test_tiles_of_33_pixels(chunked):
    torch.manual_seed(0)
    model, image = torch.nn.Conv2d(3, 3, 5), torch.rand(3, 33, 33)
    x = chunked(image.numpy(), (3, 16, 16))
    options = {"dtype": "f4", "chunks": x.chunks, "depth": (0, 2, 2), "boundary": 0}
    y = cubed.map_overlap(torchcubed.tensor_function(model), x, **options)
    right = model(torch.nn.functional.pad(image, (2, 2, 2, 2))).detach()
    assert_allclose(y.compute(), right, atol=1e-5)


def test_with_no_boundary_the_function_sees_only_the_array(chunked):
    seen = []

    def note(a, b, block_id=None):
        seen.append((block_id, a.tolist(), b.tolist()))
        return a

    x = chunked(np.arange(5), 2)
    depths = [{0: (3, 1)}, 0]
    y = lazy.map_overlap(note, x, chunked(np.arange(5), 3), depth=depths, trim=True, dtype=int)
    assert_array_equal(y.compute(), np.arange(5))
    assert sorted(seen) == [
        ((0,), [0, 1, 2], [0, 1]),
        ((1,), [0, 1, 2, 3, 4], [2, 3]),
        ((2,), [1, 2, 3, 4], [4]),
    ]


def test_overlap_drops_and_adds_axes(chunked):
    v = np.arange(20).reshape(5, 4)
    options = {"depth": (1, 0), "boundary": "nearest", "drop_axis": 1, "new_axis": 0}
    y = lazy.map_overlap(lambda b: np.roll(b, 1, 0).mean(1)[None], chunked(v, 2), **options)
    assert_array_equal(y.compute(), v.mean(1)[None, [0, 0, 1, 2, 3]])


def test_a_function_that_leaves_nothing_to_trim_is_told(chunked):
    x = chunked(np.arange(6.0), 3)
    y = lazy.map_overlap(lambda b: b[1:-1], x, depth=1, boundary=0, trim=True)
    with pytest.raises(ValueError, match="pass trim=False"):
        y.compute()
    with pytest.raises(ValueError, match="boundary must be"):
        lazy.map_overlap(abs, x, depth=1, boundary="mirror")
