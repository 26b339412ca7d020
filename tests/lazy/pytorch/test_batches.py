import collections

import cubed
import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from torch import nn

import torchcubed
from tests.devices.conftest import sim as sim
from tests.models.networks import ROWS, assert_computes, directly, network
from tests.support import random, stored
from torchcubed import map_batches


@pytest.fixture
def lazy(lazy_spec):
    def make(values, chunks, **options):
        return cubed.from_array(values, chunks=chunks, spec=lazy_spec(**options))

    return make


@pytest.mark.parametrize("chunks", [(1, 8), (5, 3), (22, 1), (22, 8), (21, 7)])
@pytest.mark.parametrize("batch_size", [None, 1, 7, 100])
def test_any_chunks_and_a_model_left_in_training_mode(lazy, chunks, batch_size):
    model = network()
    y = map_batches(model, lazy(ROWS, chunks), batch_size=batch_size)
    assert (y.shape, y.dtype) == (ROWS.shape, np.float32)
    assert assert_computes(y, directly(model)).fallbacks == []
    assert model.training and model[1].num_batches_tracked == 0


def test_a_batch_size_is_kept_to_across_small_chunks(lazy):
    sizes = []
    y = map_batches(lambda x: sizes.append(len(x)) or x, lazy(ROWS, (2, 3)), batch_size=8)
    sizes.clear()
    assert_computes(y, ROWS)
    assert sorted(sizes) == [6, 8, 8]


def test_several_arrays_in_chunks_of_their_own(lazy):
    weights = np.arange(22)
    y = map_batches(lambda a, b, c: a.sum(1) * b - c, lazy(ROWS, (5, 3)), lazy(weights, 7), weights)
    assert_computes(y, ROWS.sum(1) * weights - weights)


def test_several_outputs_run_once(lazy):
    rows = []

    def f(x):
        rows.append(len(x))
        return {"best": x.max(1), "parts": (x[:, None, :2] > 0, None), "same": x}

    found = map_batches(f, lazy(ROWS, (5, 3)))
    rows.clear()
    assert found["parts"][1] is None
    results = cubed.compute(*found["best"], found["parts"][0], found["same"] + 1)
    wanted = ROWS.max(1), ROWS.argmax(1), ROWS[:, None, :2] > 0, ROWS + 1
    for result, expected in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(np.asarray(result), expected, strict=True)
    assert sum(rows) == len(ROWS)
    assert_computes(found["best"].indices, ROWS.argmax(1))


def test_a_named_tuple_stays_one(lazy):
    Pair = collections.namedtuple("Pair", "low high")
    pair = map_batches(lambda x: Pair(x.amin(1), x.amax(1)), lazy(ROWS, 5))
    assert_computes(pair.high - pair.low, np.ptp(ROWS, axis=1))


@pytest.mark.parametrize("dtype", ["U", "O", "T"])
def test_strings_arrive_as_lists(lazy, dtype):
    words = ["a", "", "three", "über", "the longest of them", "b", "cc"]

    def lengths(batch, numbers):
        assert type(batch) is list and {type(each) for each in batch} == {str}
        return torch.tensor([len(each) for each in batch]).to(numbers.device) + numbers

    y = map_batches(lengths, lazy(np.array(words, dtype), 3), np.arange(7))
    assert assert_computes(y, [len(each) + i for i, each in enumerate(words)]).fallbacks == []


def test_with_like_the_function_sees_only_real_rows(lazy):
    seen = []

    def f(x):
        seen.extend(x[:, 0].cpu().tolist())
        return x[:, :3].double()

    y = map_batches(f, lazy(ROWS, (9, 3)), like=torch.empty(0, 3, dtype=torch.float64))
    assert (y.shape, y.dtype, seen) == ((22, 3), np.float64, [])
    assert_computes(y, ROWS[:, :3])
    assert sorted(seen) == sorted(ROWS[:, 0].tolist())


def test_autocast(lazy):
    model = nn.Linear(8, 4)
    y = map_batches(model, lazy(ROWS, 5), autocast=torch.bfloat16)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = model(torch.from_numpy(ROWS)).float().numpy()
    assert y.dtype == np.float32
    result = np.asarray(y.compute())
    np.testing.assert_allclose(result, expected, atol=2e-2)
    np.testing.assert_array_equal(result, torch.tensor(result).bfloat16().float())


def test_floats_take_the_dtype_of_the_weights(lazy):
    model = network()
    assert_computes(map_batches(model, lazy(ROWS.astype("f8"), 5)), directly(model))
    assert_computes(map_batches(lambda x: model(x), lazy(ROWS.astype(">f8"), 5)), directly(model))


@pytest.mark.parametrize("dtype", ["u1", "u2", "i8", "?", "f2", "c8"])
def test_other_dtypes_arrive_as_they_are(lazy, dtype):
    values = (abs(ROWS) * 50).astype(dtype)
    y = map_batches(lambda x: x[:, 1:], lazy(values, 5))
    np.testing.assert_array_equal(np.asarray(y.compute()), values[:, 1:], strict=True)


@pytest.mark.parametrize("count", [0, 1])
def test_no_rows_or_one(lazy, count):
    model = network()
    y = map_batches(model, lazy(ROWS[:count], 5))
    assert np.asarray(y.compute()).shape == (count, 8)
    assert_computes(y, directly(model)[:count])


def test_arrays_that_are_not_lazy(tmp_path):
    values = ROWS.copy()
    on_disk = zarr.open_array(stored(tmp_path / "x.zarr", ROWS, (5, 3)))
    for x in (values, torch.from_numpy(values), on_disk, cubed.from_array(values, chunks=5)):
        assert_computes(map_batches(lambda x: x.mul_(2), x), 2 * ROWS)
    np.testing.assert_array_equal(values, ROWS)


def test_a_data_array_keeps_the_coordinates_that_apply(lazy):
    values = random((6, 3, 4, 5))
    coords = {"time": np.arange(6) * 10, "band": list("rgb"), "y": np.arange(4.0), "run": 7}
    coords["site"] = "time", list("abcdef")
    x = xr.DataArray(lazy(values, (4, 2, 3, 3)), coords, ("time", "band", "y", "x"))
    found = map_batches(lambda t: {"grey": t.mean(1), "two": t[:, :2], "flat": t.flatten(1)}, x)
    xr.testing.assert_allclose(found["grey"].compute(), x.mean("band").compute())
    assert found["two"].dims == ("time", "dim_1", "y", "x")
    assert set(found["two"].coords) == {"time", "site", "y", "run"}
    assert (found["flat"].name, set(found["flat"].coords)) == ("flat", {"time", "site", "run"})
    with pytest.raises(ValueError, match="different labels along 'time'"):
        map_batches(torch.add, x, x.assign_coords(time=np.arange(6)))


@pytest.mark.parametrize("like", [None, torch.empty(1)])
def test_the_batch_size_is_chosen_to_fit(lazy, like):
    sizes, width = [], 250_000

    def wide(x):
        sizes.append(len(x))
        return (x[:, :1] * x.new_ones(width)).amax(1)

    x = lazy(random((60, 2)), 60, allowed_mem="50MB")  # a batch on the CPU gets a fifth
    y = map_batches(wide, x, like=like)
    assert_computes(y, random((60, 2))[:, 0])
    assert 3 <= max(sizes) <= 50e6 / (4 * width)
    assert 4 * width * max(sizes) <= y.plan().max_projected_mem <= 50e6


def test_a_batch_that_cannot_fit_is_refused(lazy):
    x = lazy(random((60, 2)), 60, allowed_mem="20MB")
    with pytest.raises(ValueError, match=r"map_batches\(<lambda>\) needs .* batch_size=1\d would"):
        map_batches(lambda x: (x[:, :1] * torch.ones(250_000)).amax(1), x, batch_size=50)
    with pytest.raises(ValueError, match=r"a batch of 1 rows of shape \(2,\).*allow more memory"):
        map_batches(lambda x: (x[:, :1] * torch.ones(5_000_000)).amax(1), x)


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (nn.Linear(5, 2), ValueError, r"map_batches\(Linear\) failed .* float32 of shape \(1, 8\)"),
        (lambda x: x.sum(), ValueError, r"<lambda>.* returned a scalar"),
        (lambda x: x.sum(0), ValueError, r"returned float32 of shape \(8,\) for .* \(2, 8\)"),
        (lambda x: x @ x.T, ValueError, r"shape \(1, 1\) for .* \(1, 2\) was expected"),
        (lambda x: "cat", TypeError, r"<lambda>.* returned str"),
        (nn.Linear, TypeError, "takes a function or an nn.Module instance"),
    ],
)
def test_errors_name_the_function_and_the_shapes(lazy, f, error, message):
    with pytest.raises(error, match=message):
        map_batches(f, lazy(ROWS, 5))


def test_errors_in_a_task_do_too(lazy):
    def shrinking(x):
        return x[:3]

    with pytest.raises(ValueError, match=r"shrinking\) returned .* \(3, 8\) for .* \(11, 8\)"):
        map_batches(shrinking, lazy(ROWS, 11)).compute()
    with pytest.raises(IndexError, match=r"\(Embedding\) called the function on int64 of shape"):
        map_batches(nn.Embedding(5, 2), lazy(np.arange(9), 9)).compute()


def test_bad_arguments(lazy):
    with pytest.raises(ValueError, match=r"equally many rows.*\(22, 8\), \(3,\)"):
        map_batches(torch.add, lazy(ROWS, 5), np.ones(3))
    with pytest.raises(ValueError, match="batch_size"):
        map_batches(torch.sin, lazy(ROWS, 5), batch_size=0)
    with pytest.raises(TypeError, match="autocast=True"):
        map_batches(torch.sin, lazy(ROWS, 5), autocast=True)
    with pytest.raises(TypeError, match="open it with cubed"):
        map_batches(torch.sin, "images.zarr")
    with pytest.raises(TypeError, match="masked"):
        map_batches(torch.sin, np.ma.masked_greater(ROWS, 0))
    with pytest.raises(ValueError, match=r"(?s)uint8 of shape \(1, 8\).*x / 255"):
        map_batches(nn.Linear(8, 2), lazy(np.ones((4, 8), "u1"), 2))
    with pytest.raises(TypeError, match="datetime64"):
        map_batches(torch.sin, np.zeros(3, "M8[s]"))


def test_on_several_devices(sim, make_spec):
    model, spec = network(), make_spec(device=["sim:0", "sim:2"])
    y = map_batches(model, cubed.from_array(ROWS, chunks=(8, 3), spec=spec), batch_size=4)
    report = assert_computes(y, directly(model))
    assert ({each.device for each in report.chunks}, report.fallbacks) == ({"sim:0", "sim:2"}, [])


@pytest.mark.slow
def test_in_other_processes(lazy):
    model = network()
    options = {"executor_name": "processes", "executor_options": {"max_workers": 1}}
    x = lazy(ROWS, (8, 3), **options)
    first, second = map_batches(lambda t: (model(t), t + 1), x)
    tiled = torchcubed.map_tiles(lambda t: t * 2, second, tile=(4, 4), halo=1, blend="linear")
    assert_computes(first + tiled, directly(model) + 2 * (ROWS + 1))
