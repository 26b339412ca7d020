"""The forms that make kernels and tiles quick give the same values as the plain ones."""

import re

import cubed
import numpy as np
import pytest
import torch

import torchcubed
from tests.support import random
from torchcubed.array_api.interop import torch_calls
from torchcubed.kernels import evaluate, tiles

VALUES = random((6, 40)) * 4 - 2
VALUES[:2] = np.nan
VALUES[4, ::3] = np.inf


@pytest.fixture
def graphs(monkeypatch):
    texts, run_call = [], evaluate.run_call
    monkeypatch.setattr(evaluate, "run_call", lambda c: texts.append(c.program) or run_call(c))
    return texts


def mapped(function, spec):
    x = cubed.from_array(VALUES, chunks=VALUES.shape, spec=spec)
    return np.asarray(cubed.map_blocks(function, x, dtype="f4").compute())


def test_masks_in_tiles(make_spec, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_SIZE", 20)

    def function(x):
        kept = np.where(np.isnan(x), 3, np.fmax(x, np.float32(0.5)))
        return kept * (x > 1) + np.isfinite(x) + np.all(x != x, axis=1, keepdims=True)

    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(mapped(function, make_spec()), function(VALUES))


def test_torchs_calls_join_the_graph_and_keep_their_values(make_spec, graphs):
    spec, calls = make_spec(executor_name="single-threaded"), {}
    for name, (_, most, keywords) in torch_calls._TABLE.items():
        f = getattr(torch, name)
        if "dim" in keywords:
            calls[name] = lambda x, f=f: f(x, dim=1, keepdim=True) + x
        elif name == "where":
            calls[name] = lambda x: torch.where(x > 0, x, 0.5)
        else:
            calls[name] = lambda x, f=f, most=most: f(*[[x], [x, x * x], [x, -1, 1]][most - 1])
    for name, call in calls.items():
        graphs.clear()
        found = mapped(lambda x, call=call: call(x * 2) + 1, spec)
        assert len(graphs) == 1, name
        expected = call(torch.from_numpy(VALUES) * 2) + 1
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, err_msg=name)


def test_a_leading_axis_and_a_short_one_in_a_kernel(make_spec):
    data = random((40, 3300, 2))
    x = cubed.from_array(data, chunks=data.shape, spec=make_spec(compile=True))
    y = cubed.max(cubed.std(x, axis=0), axis=-1)
    assert "ahead(in_ptr" in str(torchcubed.explain(y))
    np.testing.assert_allclose(y.compute(), data.std(0).max(-1), rtol=1e-5)


def test_masks_into_and_out_of_a_kernel(make_spec):
    spec = make_spec(compile=True)
    x, mask = (cubed.from_array(a, chunks=VALUES.shape, spec=spec) for a in (VALUES, VALUES < 1))
    found = cubed.compute((x > 0) & mask, cubed.where(mask, x, 0))
    np.testing.assert_array_equal(found[0], (VALUES > 0) & (VALUES < 1), strict=True)
    np.testing.assert_array_equal(found[1], np.where(VALUES < 1, VALUES, 0))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("idiom", "operation"),
    [
        (lambda x: np.where(np.isnan(x), 0, x), "nan_to_zero"),
        (lambda x: np.where(~np.isnan(x), x, -np.inf), "nan_to_lowest"),
        (lambda x: np.where(x == x, x, np.inf), "nan_to_highest"),
        (lambda x: (x == x).astype(x.dtype), "one_if_number"),
        (lambda x: np.logical_not(x != x).astype("int32"), "one_if_number"),
        (lambda x: np.where(x != x, -0.0, x), "where"),
        (lambda x: np.where(x != x, x, 0), "where"),
        (lambda x: np.where(x != x, 0, x + 1), "where"),
        (lambda x: np.where(x == -x, x, 0), "where"),
    ],
)
def test_the_idioms_for_missing_values_need_no_mask(idiom, operation, dtype, make_spec, graphs):
    values = np.array([1.5, np.nan, -0.0, np.inf, -np.inf], dtype)
    x = cubed.from_array(values, chunks=5, spec=make_spec())
    found = cubed.map_blocks(idiom, x, dtype=idiom(values).dtype).compute()
    assert np.asarray(found).tobytes() == idiom(values).tobytes()
    names = [each.name.split("[")[0] for graph in graphs for each in graph.operations]
    assert operation in names and ("where" in names) == (operation == "where")


def test_what_follows_a_complex_magnitude_is_a_graph_of_its_own(make_spec, graphs):
    def power(x):
        return abs(np.fft.fft(x[2:4])).sum(axis=0) ** 2 + x

    spec = make_spec(compile="auto")
    np.testing.assert_allclose(mapped(power, spec), power(VALUES), rtol=1e-4)
    are_traced = [[each.traced is not None for each in graph.operations] for graph in graphs]
    assert [False] in are_traced and are_traced[-1] == [True] * 3


@pytest.mark.slow
def test_small_integers_and_fmax_stay_in_vectors(make_spec):
    def function(short, byte):
        kept = np.where((short < 40000) & (byte != 200), short.astype("f4"), np.float32("nan"))
        return np.fmax(kept, np.where(byte > 128, np.float32("nan"), byte.astype("f4")))

    arrays = [np.arange(1 << 16).astype(dtype) for dtype in ("u2", "u1")]
    spec = make_spec(compile=True)
    y = cubed.map_blocks(function, *(cubed.from_array(a, spec=spec) for a in arrays), dtype="f4")
    np.testing.assert_array_equal(y.compute(), function(*arrays))
    source = str(torchcubed.explain(y))
    assert "Vectorized<int16_t>" in source and "tmpbuf" not in source


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int16", "uint16"])
def test_every_packed_value_is_unpacked_by_a_vectorised_kernel(dtype, make_spec):
    def unpacked(chunk):
        wide = chunk.astype("f8")
        total = np.sum(wide * (chunk.astype("f4") > 5), axis=0, keepdims=True)
        return wide + total + chunk.astype("i8") + chunk.T.astype("i4").T[::-1]

    values = np.resize(np.arange(1 << 16).astype(dtype), (259, 255))
    x = cubed.from_array(values, chunks=values.shape, spec=make_spec(compile=True))
    y = cubed.map_blocks(unpacked, x, dtype="f8")
    np.testing.assert_array_equal(y.compute(), unpacked(values))
    assert "Vectorized<int16_t>" in str(torchcubed.explain(y))


@pytest.mark.slow
def test_a_mean_of_packed_values_is_one_pass_with_no_unpacked_copy(make_spec):
    values = np.resize(np.arange(1 << 16).astype("int16"), (259, 255))
    x = cubed.from_array(values, chunks=values.shape, spec=make_spec(compile=True))

    def mean(packed):
        wide = packed.astype("f8")
        return np.nanmean(np.where(wide == -32767, np.nan, wide) * 0.25 + 280, axis=1)

    np.testing.assert_allclose(mean(x).compute(), mean(values), rtol=1e-12)
    source = str(torchcubed.explain(mean(x)))
    assert "doubles(" in source
    assert not re.search(r"empty_strided_cpu\(\(s\d+, s\d+\)", source)
