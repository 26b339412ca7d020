import contextlib

import cubed
import numpy as np
import pytest

import torchcubed as xp
from tests.support import random
from torchcubed._task import Task, running
from torchcubed.array_api.array import node_of
from torchcubed.devices.driver import CPU
from torchcubed.kernels import tiles
from torchcubed.kernels.evaluate import evaluate
from torchcubed.kernels.operations import POINTWISE_NAMES


def shared_temporaries(m, a, b):
    total = a + b
    same = m.positive(total)  # may be the very same tensor, so `total` must not be overwritten
    return m.sin(total) * 2, same - 1, total * total + total, m.where(total > 1, total, a)


def reductions(m, a, b):
    deviation = a - m.mean(a, axis=0, keepdims=True)
    return m.sum(deviation * b, axis=(0, 2)), m.max(deviation, axis=1), deviation, m.min(a.T + 1)


def nested_joins(m, a, b):
    inner = m.concat([a + 1, a], axis=1)
    return m.concat([m.concat([inner, inner * 2], axis=2), m.concat([inner, inner], axis=2)]), inner


@pytest.mark.parametrize("program", [shared_temporaries, reductions, nested_joins])
@pytest.mark.parametrize("tile_size", [1, 7, 100, 10_000])
def test_any_tile_size_gives_numpys_answer(monkeypatch, program, tile_size):
    monkeypatch.setattr(tiles, "TILE_SIZE", tile_size)
    a, b = random((5, 9, 11), "f8"), random((9, 1), "f8", seed=1)
    with running(Task(CPU)):
        x, y = xp.asarray(a), xp.asarray(b)
        results = program(xp, x, y)
        evaluate(map(node_of, results))
    for result, expected in zip([*results, x, y], [*program(np, a, b), a, b], strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "float32", "uint64", "f8"])
@pytest.mark.parametrize("stretch", [1, 45])
def test_a_choice_in_tiles_keeps_every_bit(monkeypatch, dtype, stretch):
    monkeypatch.setattr(tiles, "TILE_SIZE", 100)
    bits, shape = np.random.default_rng(0), (9, 90 * np.dtype(dtype).itemsize)
    a, b = (bits.integers(0, 2 if dtype == "bool" else 256, shape, "u1").view(dtype) for _ in "ab")
    mask, one = (bits.random((9, 90 // stretch)) < 0.5).repeat(stretch, 1), np.ones((), dtype)
    for operands in [(mask, a, b), (mask, one, b), (mask[0], a, one), (mask, one, a[0, 0])]:
        with running(Task(CPU)):
            found = np.asarray(xp.where(*map(xp.asarray, operands)))
        assert found.tobytes() == np.where(*operands).tobytes()

    def nested(m, mask, a, b):  # each result takes the scratch tile of one of its operands
        first = m.where(mask, m.where(mask[::-1], a, b), b)
        return m.where(mask[0], b, m.where(m.logical_not(mask), a, first))

    with running(Task(CPU)):
        found = np.asarray(nested(xp, *map(xp.asarray, (mask, a, b))))
    assert found.tobytes() == nested(np, mask, a, b).tobytes()


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint32", "float16", "float32", "complex64"])
def test_every_operation_is_the_same_in_tiles(monkeypatch, dtype):
    data = (random((6, 9)) * 5).astype(dtype)

    def results():
        with running(Task(CPU)):
            x, found = xp.asarray(data), []
            for ufunc in (getattr(np, name, None) for name in sorted(POINTWISE_NAMES)):
                with contextlib.suppress(TypeError):  # not for this dtype
                    if isinstance(ufunc, np.ufunc):
                        found.append(ufunc(*[x * x] * ufunc.nin).astype("c16") * 2)
            found += [
                np.nansum(x),
                x.astype("c16").real.astype("f8").sum(0),
                np.sum(x != 0, axis=1),
            ]
            evaluate(map(node_of, found))
        return found

    whole = results()
    monkeypatch.setattr(tiles, "TILE_SIZE", 7)
    assert len(whole) > 20
    for tiled, expected in zip(results(), whole, strict=True):
        np.testing.assert_allclose(tiled, expected, rtol=1e-3 if dtype != "float32" else 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axis", [0, 2, (1, 2), None])
@pytest.mark.parametrize("name", ["nansum", "nanmean", "nanvar", "nanmax", "nanmin", "mean"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_reductions_that_skip_nan_in_tiles(make_spec, monkeypatch, name, axis, dtype):
    monkeypatch.setattr(tiles, "TILE_SIZE", 50)
    values = random((8, 9, 30), dtype) + 280
    values[:, 2], values[3, 5, ::4] = np.nan, np.nan
    if axis in (0, 2):  # one tile's total is NaN, though it has no NaN
        values[:2, 7, 0], values[0, 7, 1] = (np.inf, -np.inf), -np.inf
    x = cubed.from_array(values, chunks=(4, 9, 30), spec=make_spec())
    function = getattr(np, name)
    expected = function(values.astype("f8"), axis=axis).astype(dtype)
    np.testing.assert_allclose(function(x, axis=axis).compute(), expected, rtol=1e-6, strict=True)


def test_tiles_add_singles_as_doubles_where_that_shows(make_spec, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_SIZE", 50)
    values = np.ones((10, 20), "f4")
    values[:, 0] = 2**24
    x = cubed.from_array(values, chunks=values.shape, spec=make_spec())
    assert (np.nansum(x, axis=1, dtype="f8").compute() == 2**24 + 19).all()
    assert not np.std(x[:, 1:] * np.float32(280.1), axis=1).compute().any()
    np.testing.assert_allclose(np.mean(x[:, 1:] * np.float32(1e38), axis=1).compute(), 1e38, 1e-6)


@pytest.mark.parametrize("length", [255, 256, 700])
def test_a_count_of_truths_does_not_wrap(monkeypatch, length):
    monkeypatch.setattr(tiles, "TILE_SIZE", 300)
    a = np.stack([np.ones(length), np.arange(length), np.zeros(length)])
    with running(Task(CPU)):
        for dtype in ("int64", "float64"):
            found = np.asarray(np.sum(xp.asarray(a) > 0, axis=1, dtype=dtype))
            np.testing.assert_array_equal(found, np.sum(a > 0, axis=1, dtype=dtype), strict=True)


def rearranged_results(m, a, b):
    deviation = a - m.mean(a, axis=0, keepdims=True)
    return m.sum(deviation * b, axis=(0, 2)), m.max(deviation, axis=1), m.min(deviation.T + 1)


@pytest.mark.parametrize("program", [shared_temporaries, rearranged_results])
@pytest.mark.parametrize("order", [(1, 2, 0), (2, 0, 1), (0, 2, 1), (2, 1, 0)])
def test_tiles_follow_the_order_of_memory(monkeypatch, program, order):
    shapes, loop = [], tiles._run_loop
    monkeypatch.setattr(tiles, "TILE_SIZE", 7)
    monkeypatch.setattr(tiles, "_run_loop", lambda *a: shapes.append(a[1]) or loop(*a))
    a = random((5, 9, 11), "f8")
    b = random((a.shape[order[1]], 1), "f8", seed=1)
    with running(Task(CPU)):
        results = program(xp, xp.permute_dims(xp.asarray(a), order), xp.asarray(b))
        evaluate(map(node_of, results))
    for result, expected in zip(results, program(np, a.transpose(order), b), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-12, atol=1e-14)
    assert a.shape in shapes


def test_a_loop_goes_on_through_a_dropped_leading_axis(monkeypatch):
    loops, loop = [], tiles._run_loop
    monkeypatch.setattr(tiles, "TILE_SIZE", 10)
    monkeypatch.setattr(tiles, "_run_loop", lambda *a: loops.append(a[1]) or loop(*a))
    a, b = random((1, 6, 6), "f8"), random((6, 1), "f8", seed=1)
    with running(Task(CPU)):
        x, y = xp.asarray(a), xp.asarray(b)
        np.testing.assert_array_equal(xp.squeeze(x * x, 0) + y, (a * a)[0] + b, strict=True)
        assert len(loops) == 1
        np.testing.assert_array_equal(xp.squeeze(x * x, 0).T + y, (a * a)[0].T + b, strict=True)


def test_views_of_one_array_count_once_toward_what_a_graph_may_hold():
    a = random((1000,), "f8")
    with running(Task(CPU, pending_limit=2 * a.nbytes)):
        x = xp.asarray(a)
        window = sum((x[start : start + 990] for start in range(1, 9)), x[:990])
        assert node_of(window).pending_count == 8
        apart = sum((xp.asarray(a) for _ in range(8)), x)
        assert node_of(apart).pending_count < 3


def test_reductions_that_are_ready_share_a_pass(make_spec, monkeypatch):
    def function(chunk):
        centre = np.nansum(chunk, axis=0, keepdims=True) / np.sum(chunk == chunk, axis=0)
        return np.nansum((chunk - centre) ** 2, axis=0, keepdims=True) + np.nanmax(chunk, axis=0)

    passes, loop = [], tiles._run_loop
    monkeypatch.setattr(tiles, "TILE_SIZE", 64)
    monkeypatch.setattr(tiles, "_run_loop", lambda *a: passes.append(a[1]) or loop(*a))
    values = np.random.default_rng(0).random((30, 40))
    x = cubed.from_array(values, chunks=values.shape, spec=make_spec())
    found = cubed.map_blocks(function, x, dtype="f8", chunks=(1, 40)).compute()
    np.testing.assert_allclose(found, function(values))
    assert passes.count(values.shape) == 2
