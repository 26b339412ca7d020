"""Windows, crops, subsets of rows, and the forms in which `ArrayDataset` takes its arrays."""

import collections
import tracemalloc

import cubed
import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn

import torchcubed
from tests.support import random
from torchcubed import ArrayDataset
from torchcubed.chunks.encoding import ChunkEncoding
from torchcubed.lazy.pytorch import sources

# Each element tells its row and its place.
MAPS = np.arange(60 * 9 * 13, dtype="float32").reshape(60, 9, 13)
TIMES = np.arange(60)


@pytest.fixture
def weather(tmp_path, lazy_spec):
    """A Dataset in memory, and the same from a store with one map to a chunk."""
    dims = "time", "lat", "lon"
    variables = {"t": (dims, random((240, 16, 32))), "u": (dims, random((240, 16, 32)) ** 2)}
    made = xr.Dataset(variables | {"step": ("time", np.arange(240))})
    made = made.assign_coords(time=np.arange(240).astype("M8[h]").astype("M8[ns]"))
    encoding = {name: {"chunks": (1, 16, 32)} for name in variables}
    made.to_zarr(tmp_path / "weather.zarr", consolidated=False, encoding=encoding)
    lazily = {"consolidated": False, "from_array_kwargs": {"spec": lazy_spec(allowed_mem="4MB")}}
    return made, xr.open_zarr(tmp_path / "weather.zarr", **lazily)


def origins_of(dataset, window, patch=MAPS.shape[1:]):
    """Of the samples of `MAPS` and `TIMES`, which must hold the values at those origins."""
    origins = []
    for maps, times in dataset:
        for sample, time in zip(maps.numpy(), times.numpy(), strict=True):
            row, y, x = map(int, np.unravel_index(int(sample.flat[0]), MAPS.shape))
            rows = slice(row, row + window) if window else row
            expected = MAPS[rows, y : y + patch[0], x : x + patch[1]]
            np.testing.assert_array_equal(sample, expected, strict=True)
            np.testing.assert_array_equal(time, TIMES[rows])
            origins.append((row, y, x))
    return origins


@pytest.mark.parametrize(
    ("options", "starts"),
    [
        ({"window": 6}, range(55)),
        ({"window": 1}, range(60)),
        ({"window": 60}, [0]),
        ({"window": 4, "stride": 7}, range(0, 57, 7)),
        ({"stride": 9}, range(0, 60, 9)),
        ({"window": 3, "stride": 2, "rows": slice(11, -20)}, range(11, 38, 2)),
        ({"window": 3, "rows": [50, 51, 52, 53, 7, 20, 21, 22]}, [50, 51, 20]),
        ({"window": 4, "stride": 3, "rows": TIMES % 30 >= 22}, [22, 25, 52, 55]),
        ({"rows": [41, -1, 3, 41, 17]}, [41, 59, 3, 41, 17]),
        ({"rows": torch.arange(60) * 7 % 60}, TIMES * 7 % 60),
        ({"rows": slice(None, None, -4)}, range(59, 0, -4)),
        ({"rows": []}, []),
    ],
)
@pytest.mark.parametrize(
    ("chunks", "allowed_mem", "computed"),
    [((1, 9, 13), "150kB", True), ((7, 5, 13), "80kB", False), ((7, 5, 13), "500MB", True)],
)
def test_windows_and_subsets(on_disk, options, starts, chunks, allowed_mem, computed):
    x = on_disk(MAPS - computed, chunks, allowed_mem=allowed_mem)
    for shuffle in (False, True):
        dataset = ArrayDataset(
            x + 1 if computed else x, TIMES, batch_size=4, shuffle=shuffle, **options
        )
        found = [row for row, _, _ in origins_of(dataset, options.get("window"))]
        assert len(dataset) == -(-len(starts) // 4)
        assert sorted(found) == sorted(starts) if shuffle else found == list(starts)


def test_threads_share_the_reading_and_the_filling_of_batches(on_disk, monkeypatch):
    monkeypatch.setattr("torchcubed.lazy.pytorch.pools.core_count", lambda: 3)
    monkeypatch.setattr("torchcubed.lazy.pytorch.pools._WORTH_A_THREAD", 1)
    x = on_disk(MAPS - 1, (1, 9, 13), allowed_mem="60kB", executor_name="threads")
    dataset = ArrayDataset(x + 1, TIMES, window=4, batch_size=10, shuffle=True)
    assert sorted(origins_of(dataset, 4)) == [(row, 0, 0) for row in range(57)]


def test_windows_of_patches_and_of_text(on_disk):
    x = on_disk(MAPS, (4, 5, 6), allowed_mem="20kB")
    dataset = ArrayDataset(x, TIMES, window=3, patch=(4, 6), batch_size=7, shuffle=True)
    expected = [(row, y, x) for row in range(58) for y in (0, 4) for x in (0, 6)]
    assert sorted(origins_of(dataset, 3, (4, 6))) == expected
    assert list(ArrayDataset(np.array(list("abc")), window=2)) == [(["a", "b"],), (["b", "c"],)]


@pytest.mark.parametrize(
    ("chunks", "allowed_mem"), [((1, 9, 13), "500MB"), ((2, 3, 4), "12kB"), ((60, 9, 13), "500MB")]
)
@pytest.mark.parametrize(("window", "shuffle"), [(None, False), (3, True)])
def test_crops_lie_anywhere_and_move_each_epoch(on_disk, chunks, allowed_mem, window, shuffle):
    x = on_disk(MAPS, chunks, allowed_mem=allowed_mem)
    options = {"window": window, "rows": range(5, 55), "batch_size": 8, "shuffle": shuffle}
    dataset = ArrayDataset(x, TIMES, crops=8, patch=(6, 8), **options)
    first, second = (origins_of(dataset, window, (6, 8)) for _ in range(2))
    rows = range(5, 56 - (window or 1))
    assert collections.Counter(row for row, _, _ in first) == dict.fromkeys(rows, 8)
    assert len(dataset) == len(rows)
    assert {(y, x) for _, y, x in first} == {(y, x) for y in range(4) for x in range(6)}
    assert sorted(first) != sorted(second)
    dataset.set_epoch(0)
    assert origins_of(dataset, window, (6, 8)) == first


def test_crops_of_rows_that_do_not_fit(lazy_spec):
    spec = lazy_spec(allowed_mem="20MB")
    line = cubed.from_array(np.arange(20_000, dtype="int32"), chunks=200, spec=spec)
    scene = (line[:, None] * 20_000 + line)[None]
    crops = [each.numpy() for (each,) in ArrayDataset(scene, crops=5, patch=(30, 40))]
    offsets = np.arange(30)[:, None] * 20_000 + np.arange(40)
    assert len({each[0, 0] for each in crops}) == 5
    assert all(np.array_equal(each, each[0, 0] + offsets) for each in crops)


def test_windows_of_a_normalised_dataset_are_planned_once_and_decoded_about_once(
    weather, monkeypatch
):
    def normalised(ds):
        maps = ds[["t", "u"]]
        return ds.assign((maps - maps.mean("time")) / maps.std())

    counts = collections.Counter()

    def count(owner, name):
        original = getattr(owner, name)
        counting = lambda *args, **options: counts.update([name]) or original(*args, **options)  # noqa: E731
        monkeypatch.setattr(owner, name, counting)

    count(sources, "plan_steps")
    expected, lazy = map(normalised, weather)
    dataset = ArrayDataset(lazy, window=6, batch_size=16, shuffle=True)
    count(ChunkEncoding, "_decode")
    batches = [*dataset, *dataset]
    for batch in batches:
        assert batch.keys() == {"t", "u", "step"}
        for name in "tu":
            wanted = expected[name].values[batch["step"].numpy()]
            np.testing.assert_allclose(batch[name], wanted, atol=1e-5)
    starts = [batch["step"][:, 0].tolist() for batch in batches]
    assert sorted(row for each in starts for row in each) == sorted([*range(235)] * 2)
    assert np.mean([len({row // 20 for row in each}) for each in starts]) > 7
    assert counts["plan_steps"] == 1
    assert 2 * 480 <= counts["_decode"] < 1.5 * 2 * 480


def test_windows_stay_within_the_bound(on_disk, monkeypatch):
    # So that tracemalloc sees every buffer.
    monkeypatch.setattr("torchcubed.devices.buffers.SMALLEST_POOLED", 1 << 60)
    values = random((400, 8192))
    x = on_disk(values, (1, 8192), allowed_mem="4MB")
    dataset = ArrayDataset(x, np.arange(400), window=6, batch_size=2, shuffle=True)
    tracemalloc.start()
    try:
        assert all(np.array_equal(batch, values[rows]) for batch, rows in dataset)
        assert tracemalloc.get_traced_memory()[1] < 4e6
    finally:
        tracemalloc.stop()


def test_dicts_and_datasets_give_dicts(weather):
    made, ds = weather
    height = made.t[0].drop_vars("time")
    inputs = ds.assign(height=height, crs=0, top=ds.t.max("time"))
    found, targets, label = next(iter(ArrayDataset(inputs, {"u": ds.u}, made.step, rows=[7])))
    expected = made.isel(time=7).assign(height=height, crs=0, top=made.t.max("time"))
    torch.testing.assert_close(found, {k: torch.tensor(x.values) for k, x in expected.items()})
    torch.testing.assert_close(targets, {"u": found["u"]})
    assert label == 7


def test_a_data_array_and_its_next_times_give_pairs(weather):
    made, ds = weather
    ((now, then),) = ArrayDataset(ds.t[:-1], ds.t[1:], batch_size=240)
    np.testing.assert_array_equal(now, made.t[:-1])
    np.testing.assert_array_equal(then, made.t[1:])
    with pytest.raises(ValueError, match="same labels along 'time' in different orders"):
        ArrayDataset(ds.t, ds.u[::-1])


def test_a_model_in_the_expression_runs_once_a_row_with_its_latest_weights(on_disk):
    model, seen = nn.Linear(13, 2), []
    model.register_forward_hook(lambda module, args, result: seen.append(len(result)))
    y = torchcubed.map_batches(model, on_disk(MAPS / 1000, (8, 9, 13)))
    dataset = ArrayDataset(y * 2, y[:, 0], batch_size=60)
    for _ in range(2):
        with torch.no_grad():
            model.weight += 1
            expected = model(torch.tensor(MAPS / 1000))
        seen.clear()
        torch.testing.assert_close(list(dataset), [(expected * 2, expected[:, 0])])
        assert sum(seen) == 60


def test_bad_arguments(weather):
    made, ds = weather
    for error, message, given, options in [
        (ValueError, "window=241.*only 240", ds, {"window": 241}),
        (ValueError, "window=2.*no such run", ds, {"window": 2, "rows": [1, 3]}),
        (ValueError, "stride=0", ds, {"stride": 0}),
        (TypeError, "pass patch=", ds, {"crops": 2}),
        (IndexError, "rows has 240", ds, {"rows": range(241)}),
        (ValueError, "mask of 2", ds, {"rows": [True, False]}),
        (TypeError, "use sel", ds, {"rows": made.time[:5]}),
        (TypeError, "use sel", ds, {"rows": slice("2000", "2001")}),
        (ValueError, "no arrays", {}, {}),
        (TypeError, r"drop_vars\('when'\)", ds.assign(when=made.time), {}),
        (ValueError, "transpose the Dataset", ds.assign(u=ds.u.T), {}),
    ]:
        with pytest.raises(error, match=message):
            ArrayDataset(given, **options)


def test_patches_of_transposed_variables_are_refused():
    a = xr.DataArray(np.ones((3, 4, 4)), dims=("t", "y", "x"))
    ds = xr.Dataset({"a": a, "mask": a[0].T})
    assert len(ArrayDataset(ds)) == 3
    with pytest.raises(ValueError, match=r"different orders.*transpose"):
        ArrayDataset(ds, patch=(2, 2))
    assert len(ArrayDataset(ds.transpose("t", "y", "x"), patch=(2, 2))) == 12
