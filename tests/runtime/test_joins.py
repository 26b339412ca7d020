"""Small chunks are worked on several at a time, which must change nothing but the speed."""

import cubed
import cubed.array_api as xp
import numpy as np
import pytest
import xarray as xr
import zarr

import torchcubed
from tests.support import random, stored
from torchcubed.chunks.stored import StoredArray
from torchcubed.kernels import evaluate
from torchcubed.plan import narrowing
from torchcubed.runtime.schedule import schedule_of
from torchcubed.runtime.task import entry, evaluation
from torchcubed.runtime.task.evaluation import Evaluation

# Ragged, and with enough chunks for batches on two workers.
X, Y = random((45, 38), seed=1), random((45, 38), seed=2)
CHUNKS = (4, 3)


@pytest.fixture
def joined(monkeypatch):
    """How many chunks each join that succeeded had."""
    counts, original = [], Evaluation.joined

    def counted(self, join, *more):
        results = original(self, join, *more)
        counts.append(join.count)
        return results

    monkeypatch.setattr(Evaluation, "joined", counted)
    return counts


@pytest.fixture
def open_both(tmp_path, make_spec):
    def open_with(chunks=CHUNKS, **options):
        spec = make_spec(executor_options={"max_workers": 2}, **options)
        paths = [stored(tmp_path / name, a, chunks) for name, a in (("x", X), ("y", Y))]
        return [cubed.from_zarr(path, spec=spec) for path in paths]

    return open_with


JOINED = {
    "scalars": lambda xp, x, y: 2 * x + y,
    "used twice": lambda xp, x, y: xp.where(x > y, x, xp.astype(y * 10, xp.int8)),
    "a row": lambda xp, x, y: x - xp.mean(y, axis=0),
    "a column": lambda xp, x, y: x / xp.sum(y, axis=1, keepdims=True),
    "kept in memory": lambda xp, x, y: (z := xp.exp(x) * y) - xp.max(z, axis=0),
    "mean": lambda xp, x, y: xp.mean(x * y, axis=0),
    "variance": lambda xp, x, y: xp.var(x - xp.mean(y, axis=0), axis=0),
    "concatenated": lambda xp, x, y: xp.mean(2 * xp.concat([x, y * x]), axis=0),
    "every axis": lambda xp, x, y: xp.sum(x + y),
    "side by side": lambda xp, x, y: xp.min(x * y, axis=1) + xp.prod(x + 0.5, axis=1),
}


@pytest.mark.parametrize("chunks", [CHUNKS, (1, 5), (7, 1)])
@pytest.mark.parametrize("name", JOINED)
def test_joined_chunks_give_numpys_values(open_both, joined, name, chunks):
    result = JOINED[name](xp, *open_both(chunks)).compute()
    np.testing.assert_allclose(result, JOINED[name](np, X, Y), rtol=1e-5, atol=1e-6)
    assert joined


MAPS = random((150, 3, 10, 12), seed=3)
MAPS[MAPS < 0.1] = np.nan
ALONG_LANES = {
    "box": lambda x: np.nanmean(np.hypot(x, 2)[:, 1, 2:7, 3:], axis=(1, 2)),
    "stations": lambda x: x[:, 0][:, [1, 8, 3], [11, 0, 5]],
    "strided": lambda x: x[:, ::-1, ::3, 1::2] + 1,
    "transposed": lambda x: np.transpose(x, (3, 0, 2, 1)) * 2,
    "deviation": lambda x: np.nanstd(x, axis=(1, 3)),
    "position": lambda x: np.argmax(np.nan_to_num(x), axis=2),
    "sorted": lambda x: np.sort(x, axis=-1),
    "median": lambda x: np.nanmedian(x, axis=2),
    "weighted": lambda x: np.einsum("tlyx,y->tl", np.nan_to_num(x), np.arange(10.0)),
    "eddies": lambda x: x - np.nanmax(x, axis=3, keepdims=True),
    "stacked": lambda x: np.nanstd(x.reshape(len(x), 3, -1), axis=2),
    "spectra": lambda x: abs(np.fft.rfft(np.nan_to_num(x), axis=2)) + 1,
    "classes": lambda x: np.digitize(x, [0.2, 0.5]) + np.isin(x.round(1), np.float32([0.5, 1])),
    "histogram": lambda x: np.histogram(x, [0, 0.3, 0.4, 1])[0],
    "a box over time": lambda x: np.nanmean(x[:, 2, 1:4], axis=0),
}


@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("name", ALONG_LANES)
def test_any_operation_is_joined_along_its_lanes(tmp_path, make_spec, joined, name, length):
    path = stored(tmp_path / "x", MAPS, (length, *MAPS.shape[1:]))
    x = cubed.from_zarr(path, spec=make_spec(executor_options={"max_workers": 2}))
    with torchcubed.Report() as report:
        result = ALONG_LANES[name](x).compute()
    np.testing.assert_allclose(result, ALONG_LANES[name](MAPS), rtol=1e-5, atol=1e-6)
    assert joined
    assert not report.fallbacks


ACROSS_MAPS = {
    "differences": lambda x: x.diff("t"),
    "changes": lambda x: np.sqrt(((x - x.shift(t=2)) ** 2).mean(("y", "x"))),
    "onsets": lambda x: ((x > 0.5) & (x.shift(t=-1) <= 0.5)).sum("t"),
    "autocorrelation": lambda x: xr.corr(x, x.shift(t=1), "t"),
    "backward": lambda x: (2 * x).diff("t", 2)[::-1],
    "trend": lambda x: x.polyfit("t", 1).polyfit_coefficients,
    "regridding": lambda x: x.interp(y=[0.5, 1.2, 7.7], x=[3.5, 9.1]),
    "ranks": lambda x: x.rank("x"),
    "weighted quantile": lambda x: x.weighted(x.y + 1.0).quantile(0.3, dim=("y", "x")),
}


@pytest.mark.parametrize("name", ACROSS_MAPS)
def test_maps_are_joined_beside_their_neighbours(tmp_path, make_spec, joined, monkeypatch, name):
    monkeypatch.setattr(narrowing, "SMALLEST_NARROWED", 0)
    maps, dims = random((600, 10, 12), seed=4), ("t", "y", "x")
    maps[maps < 0.1] = np.nan
    spec = make_spec(executor_options={"max_workers": 2})
    x = xr.DataArray(
        cubed.from_zarr(stored(tmp_path / "x", maps, (1, 10, 12)), spec=spec), dims=dims
    )
    found, wanted = (ACROSS_MAPS[name](each).values for each in (x, xr.DataArray(maps, dims=dims)))
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)
    assert sum(joined) > len(maps) / 2


LAYOUTS = {
    "compressed": {},
    "raw": {"compressors": None},
    "big-endian": {"serializer": zarr.codecs.BytesCodec(endian="big")},
    "transposed": {"filters": [zarr.codecs.TransposeCodec(order=(0, 2, 1))]},
    "sharded": {"shards": (8, 6, 6)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stored_chunks_are_decoded_into_their_places(tmp_path, make_spec, monkeypatch, layout):
    values = random((59, 6, 6), seed=4)
    values[10:12] = 0  # a chunk that has no file
    path = stored(tmp_path / "x", values, (2, 6, 6), **LAYOUTS[layout])
    monkeypatch.setattr(evaluation, "concat", None)
    x = cubed.from_zarr(path, spec=make_spec(executor_options={"max_workers": 2}))
    np.testing.assert_allclose(np.std(x, axis=0).compute(), values.std(axis=0), rtol=1e-5)
    np.testing.assert_array_equal((x.T + 1).rechunk((6, 6, 20)).compute(), values.T + 1)


def test_joined_chunks_are_one_graph_however_large(tmp_path, make_spec, monkeypatch):
    monkeypatch.setattr(entry, "_SMALLEST_PENDING_LIMIT", 0)
    path = stored(tmp_path / "x", MAPS[:16], (1, *MAPS.shape[1:]))
    x = cubed.from_zarr(path, spec=make_spec(executor_options={"max_workers": 1}))
    calls, run = [], evaluate.run_call
    monkeypatch.setattr(evaluate, "run_call", lambda call: calls.append(call) or run(call))
    found = np.nansum(np.sqrt(x) + 1, axis=0).compute()
    np.testing.assert_allclose(found, np.nansum(np.sqrt(MAPS[:16]) + 1, axis=0), rtol=1e-5)
    assert len(calls) == 1


def test_precompiled_kernels_serve_joined_maps(tmp_path, make_spec, joined):
    path = stored(tmp_path / "x", MAPS[:128], (1, *MAPS.shape[1:]))
    x = cubed.from_zarr(path, spec=make_spec(compile=True, executor_options={"max_workers": 2}))
    torchcubed.precompile(z := np.sum(x * x, axis=(1, 2, 3)))
    joined.clear()
    with torchcubed.Report() as report:
        z.compute()
    assert joined
    assert not report.compilations


def test_a_transposed_operand_keeps_its_own_chunks(make_spec):
    square = X[:36, :36]
    x = cubed.from_array(square, chunks=3, spec=make_spec())
    added = cubed.core.blockwise(np.add, "ij", x, "ij", x, "ji", dtype=x.dtype)
    swapped = square.reshape(12, 3, 12, 3).transpose(2, 1, 0, 3).reshape(36, 36)
    np.testing.assert_array_equal(added.compute(), square + swapped)


def test_a_users_function_gets_the_chunks_as_they_are(open_both):
    x, _ = open_both()
    sizes = cubed.map_blocks(lambda c: np.full_like(c, c.size), x, dtype=x.dtype)
    assert float(xp.max(sizes).compute()) == 12
    assert np.asarray((sizes + 0).compute()).max() == 12


def test_a_reduction_that_depends_on_the_chunks_keeps_them(open_both):
    x, _ = open_both(chunks=(9, 3))
    peaks = cubed.core.reduction(x, np.max, combine_func=np.sum, axis=0, dtype=x.dtype)
    expected = np.maximum.reduceat(X, range(0, 45, 9)).sum(axis=0)
    np.testing.assert_allclose(peaks.compute(), expected, rtol=1e-5)
    running = xp.cumulative_sum(x, axis=0).compute()
    np.testing.assert_allclose(running, np.cumsum(X, axis=0), rtol=1e-5)


def test_each_chunk_is_still_a_task_and_is_reported_once(open_both, joined):
    class Counting(cubed.Callback):
        tasks = 0

        def on_task_end(self, event):
            self.tasks += event.num_tasks * (event.name != "create-arrays")

    x, y = open_both()
    counting, report = Counting(), torchcubed.Report()
    (x + y).compute(callbacks=[counting, report])
    assert joined
    assert counting.tasks == x.npartitions
    assert sorted(chunk.coords for chunk in report.chunks) == list(np.ndindex(x.numblocks))


def test_an_error_names_its_own_chunk(open_both, tmp_path):
    x, y = open_both()
    (tmp_path / "x" / "c" / "5" / "7").write_bytes(b"short")
    with pytest.raises(ValueError, match=r"(?s)c/5/7 is damaged.*chunk \(5, 7\)"):
        (x + y).compute()


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_retried_update_in_place_is_applied_once(open_both, tmp_path, monkeypatch, outputs):
    x, _ = open_both()
    write, failed = StoredArray.write, set()

    def fail_once(self, region, data):
        is_last_output = bool((data < 0).any()) == (outputs == 2)
        if is_last_output and region[0].start == 20 and region[1].start not in failed:
            failed.add(region[1].start)
            if len(failed) == 3:
                raise OSError("a passing fault")
        write(self, region, data)

    monkeypatch.setattr(StoredArray, "write", fail_once)
    targets = [zarr.open_array(tmp_path / name, mode="r+") for name in "xy"]
    cubed.store([x + 1, x - 2][:outputs], targets[:outputs])
    assert len(failed) > 3
    for target, expected in zip(targets, [X + 1, X - 2][:outputs], strict=False):
        np.testing.assert_array_equal(target[:], expected)


def test_a_region_gets_its_own_chunks(open_both, joined, tmp_path):
    x, y = open_both(chunks=(5, 2))
    target = zarr.create_array(tmp_path / "out", shape=(55, 40), chunks=(5, 2), dtype=X.dtype)
    cubed.to_zarr(x + y, target, region=(slice(10, 55), slice(2, 40)))
    np.testing.assert_array_equal(target[:], np.pad(X + Y, ((10, 0), (2, 0))))
    assert joined


def test_nothing_is_joined_without_the_memory_for_it(open_both, joined):
    x, y = open_both(allowed_mem=3000, reserved_mem=0)
    np.testing.assert_allclose(xp.sum(x + y, axis=0).compute(), (X + Y).sum(axis=0), rtol=1e-5)
    assert not joined


def test_precompiled_kernels_serve_joined_chunks(open_both, joined):
    x, y = open_both(compile=True)
    z = xp.tanh(x) - xp.sum(xp.tanh(y), axis=0)
    torchcubed.precompile(z)
    joined.clear()
    with torchcubed.Report() as report:
        np.testing.assert_allclose(z.compute(), np.tanh(X) - np.tanh(Y).sum(axis=0), rtol=1e-5)
    assert joined
    assert not report.compilations
    assert {chunk.mode for chunk in report.chunks} == {"compiled"}


def test_a_groupby_reads_small_chunks_several_at_a_time(tmp_path, make_spec):
    values = random((230, 100, 100))
    x = cubed.from_zarr(
        stored(tmp_path / "x", values, (23, 100, 100)), spec=make_spec(allowed_mem="2GB")
    )
    labels = {"group": ("time", np.arange(230) // 17 % 4)}
    means, expected = (
        xr.DataArray(each, labels, ("time", "y", "x")).groupby("group").mean()
        for each in (x, values)
    )
    steps = schedule_of(cubed.plan(means.data)).steps.values()
    assert 230 in {n for step in steps for op in step.ops for n in op.grids[0].largest}
    np.testing.assert_allclose(means.values, expected.values, rtol=1e-5)
