import cubed
import cubed.array_api as xp
import numpy as np
import pytest
import torch
import xarray as xr
import zarr

import torchcubed
from tests.support import random, stored

DATA = random((7, 10))


@pytest.fixture
def path(tmp_path):
    return stored(tmp_path / "in", DATA, (3, 4))


@pytest.mark.parametrize("executor", ["single-threaded", "threads", "processes"])
def test_every_way_to_compute(make_spec, path, tmp_path, executor):
    x = cubed.from_zarr(path, spec=make_spec(executor_name=executor, compile=True))
    y, total = x * 2 + 1, xp.sum(x, axis=0)
    with torchcubed.Report() as report:
        first, second = cubed.compute(y, total)
    assert isinstance(first, torchcubed.Array) and isinstance(first.tensor, torch.Tensor)
    np.testing.assert_array_equal(first, DATA * 2 + 1)
    np.testing.assert_allclose(second, DATA.sum(0), rtol=1e-6)
    of_y = [chunk for chunk in report.chunks if chunk.array == y.name]
    assert sorted(chunk.coords for chunk in of_y) == list(np.ndindex(3, 3))
    assert {(chunk.device, chunk.mode) for chunk in of_y} == {("cpu", "compiled")}
    assert report.fallbacks == [] and report.transfers == []

    target = zarr.create_array(tmp_path / "old", shape=(7, 10), chunks=(3, 4), dtype="f4")
    cubed.store([y, x], [target, tmp_path / "new"])
    np.testing.assert_array_equal(target[...], DATA * 2 + 1)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "new")[...], DATA)


SOURCES = {
    "from_zarr": lambda x: x,
    "from_array": lambda x: cubed.from_array(DATA, chunks=4, spec=x.spec),
    "asarray": lambda x: xp.asarray(DATA, chunks=4, spec=x.spec),
    "tensor": lambda x: cubed.from_array(torch.ones(5, 5), chunks=4, spec=x.spec),
    "small tensor": lambda x: xp.asarray(torch.ones(5, requires_grad=True), spec=x.spec),
    "slice": lambda x: x[1:, ::2],
    "concat": lambda x: xp.concat([x, x]),
    "rechunk": lambda x: x.rechunk((7, 1)),
    "arange": lambda x: xp.arange(9, chunks=4, spec=x.spec),
    "full": lambda x: xp.full(9, 2.5, chunks=4, spec=x.spec),
    "random": lambda x: cubed.random.random(9, chunks=4, spec=x.spec),
    "numpy": lambda x: cubed.map_blocks(lambda c: np.ones(c.shape), x, dtype="f8"),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimize_graph": False},
        {"optimize_function": cubed.core.optimization.fuse_all_optimize_dag},
    ],
    ids=["ours", "none", "cubeds"],
)
def test_chunks_from_every_source_arrive_as_arrays(make_spec, path, source, options):
    seen = set()

    def look(chunk):
        seen.add(type(chunk))
        return chunk

    x = SOURCES[source](cubed.from_zarr(path, spec=make_spec()))
    with torchcubed.Report() as report:
        cubed.map_blocks(look, x, dtype=x.dtype).compute(**options)
    assert seen == {torchcubed.Array} and report.fallbacks == []


@pytest.mark.parametrize(
    ("build", "mode", "falls_back"),
    [
        (lambda x: x[1:], "copy", False),
        (lambda x: x + 1, "eager", False),
        (lambda x: cubed.map_blocks(lambda c: np.asarray(c) + 1, x, dtype="f4"), "numpy", True),
    ],
)
def test_the_report_gives_the_true_mode(make_spec, path, build, mode, falls_back):
    with torchcubed.Report() as report:
        build(cubed.from_zarr(path, spec=make_spec())).compute()
    assert {chunk.mode for chunk in report.chunks} == {mode}
    assert bool(report.fallbacks) == falls_back


def test_a_function_that_writes_to_its_chunk_harms_no_other_reader(make_spec):
    def spoil(chunk):
        chunk += 1
        chunk[0] = -5
        return chunk

    data = DATA.copy()
    x = cubed.from_array(data, chunks=(7, 10), spec=make_spec())
    result = (cubed.map_blocks(spoil, x, dtype="f4") * 0 + x).compute()
    np.testing.assert_array_equal(result, DATA)
    np.testing.assert_array_equal(data, DATA)


def test_a_function_may_reuse_the_array_that_it_returns(make_spec):
    buffer = np.empty(2)

    def fill(chunk, block_id=None):
        buffer[:] = block_id[0]
        return buffer

    spec = make_spec(executor_name="single-threaded")
    x = cubed.map_blocks(fill, xp.ones(8, chunks=2, spec=spec), dtype="f8")
    assert np.asarray(xp.flip(x).compute()).tolist() == [3, 3, 2, 2, 1, 1, 0, 0]


def test_a_result_has_its_declared_dtype_whether_it_is_fused_or_not(make_spec):
    x = cubed.map_blocks(lambda c: c * 60, xp.arange(4, spec=make_spec()), dtype="uint8") * 2
    for optimize in (True, False):
        assert np.asarray(x.compute(optimize_graph=optimize)).tolist() == [0, 120, 240, 104]


def test_a_chunk_of_the_wrong_shape_is_an_error(make_spec):
    x = cubed.map_blocks(lambda c: c[:2], xp.ones(6, chunks=3, spec=make_spec()), dtype="f8")
    with pytest.raises(ValueError, match=r"shape \(2,\) where the plan has \(3,\).*chunks="):
        x.compute()


def test_dtypes_that_torch_lacks_run_on_numpy_and_say_so(make_spec):
    days = np.arange("2020-01-01", "2020-01-07", dtype="datetime64[D]")
    x = cubed.from_array(days, chunks=4, spec=make_spec())
    later = cubed.map_blocks(lambda c: c + np.timedelta64(1, "D"), x[1:], dtype=days.dtype)
    with torchcubed.Report() as report:
        np.testing.assert_array_equal(later.compute(), days[1:] + 1)
    assert {chunk.mode for chunk in report.chunks} == {"numpy"}
    assert any("datetime64" in fallback.reason for fallback in report.fallbacks)


def test_callbacks_see_cubeds_own_task_results_and_counts(make_spec, path):
    events = []

    class Recorder(cubed.Callback):
        def on_task_end(self, event):
            events.append(event.result)

    y = xp.mean(cubed.from_zarr(path, spec=make_spec()))
    y.compute(callbacks=[Recorder()])
    assert events == [None] * y.plan().num_tasks


def only_numpy(chunk):
    return torch.from_numpy(chunk).mul_(2).numpy()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimize_graph": False},
        {"optimize_function": cubed.core.optimization.fuse_all_optimize_dag},
    ],
    ids=["ours", "none", "cubeds"],
)
def test_a_function_that_takes_only_numpy_arrays_gets_them(make_spec, path, options):
    x = cubed.from_zarr(path, spec=make_spec()) + 1
    overlap = {"chunks": x.chunks, "depth": 1, "boundary": 0, "trim": False}
    arrays = [
        cubed.map_blocks(only_numpy, x, dtype="f4") - x,
        cubed.map_overlap(lambda c: only_numpy(c)[1:-1, 1:-1], x, dtype="f4", **overlap) - x,
        cubed.core.reduction(
            x, lambda c, **k: only_numpy(c).sum(**k) / 2, np.sum, axis=0, dtype="f4"
        ),
    ]
    for array, expected in zip(arrays, [DATA + 1, DATA + 1, (DATA + 1).sum(0)], strict=True):
        with torchcubed.Report() as report:
            np.testing.assert_allclose(array.compute(**options), expected, rtol=1e-6)
        assert any("only NumPy arrays" in fallback.reason for fallback in report.fallbacks)
        assert "numpy" in {chunk.mode for chunk in report.chunks}


def test_a_functions_own_error_is_raised_with_its_place(make_spec, path):
    y = cubed.map_blocks(lambda c: c + len(5), cubed.from_zarr(path, spec=make_spec()), dtype="f4")
    with pytest.raises(TypeError, match=rf"has no len\(\)\n.*of {y.name} on cpu.*c \+ len\(5\)"):
        y.compute()


def test_an_index_that_only_permutes(make_spec):
    x = xp.asarray([10, 20, 30], chunks=2, spec=make_spec())
    assert np.asarray(x[[2, 0, 1]].compute()).tolist() == [30, 10, 20]


@pytest.mark.parametrize("arguments", [(0, 1, 0.1), (10, 0, -3), (1, -1, -0.25), (3, 50, 7)])
def test_arange_with_any_step(make_spec, arguments):
    x, expected = xp.arange(*arguments, chunks=3, spec=make_spec()), np.arange(*arguments)
    np.testing.assert_allclose(x.compute(), expected, atol=1e-15)
    np.testing.assert_allclose(xp.sum(x).compute(), expected.sum())


def test_a_short_result_is_broadcast_whether_it_is_fused_or_not(make_spec):
    x = cubed.from_array(DATA, chunks=(3, 2), spec=make_spec())
    y = xp.sum(cubed.map_blocks(lambda chunk: chunk[:1], x, dtype="f4"), axis=0)
    np.testing.assert_allclose(y.compute(), y.compute(optimize_graph=False), rtol=1e-6)


def test_shuffling_a_chunk_loses_no_rows(make_spec):
    def shuffle(chunk):
        np.random.default_rng(0).shuffle(chunk)
        return chunk

    y = cubed.map_blocks(shuffle, xp.asarray(DATA, spec=make_spec()), dtype="f4")
    np.testing.assert_array_equal(y.compute(), shuffle(DATA.copy()))


@pytest.mark.parametrize("opened_by", ["cubed", "xarray"])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x + 1,
        lambda m, x: x @ x,
        lambda m, x: x + x.T,
        lambda m, x: m.flip(x) - x[0, :],
    ],
)
def test_storing_into_an_array_that_is_also_read(make_spec, tmp_path, function, opened_by):
    data, spec = random((12, 12), "f8"), make_spec(executor_name="single-threaded")
    xr.Dataset({"v": (("y", "x"), data)}).to_zarr(
        tmp_path / "in", encoding={"v": {"chunks": (3, 3)}}
    )
    if opened_by == "cubed":
        x = cubed.from_zarr(tmp_path / "in", path="v", spec=spec)
    else:
        options = {"chunked_array_type": "cubed", "from_array_kwargs": {"spec": spec}}
        x = xr.open_zarr(tmp_path / "in", chunks={}, **options).v.data
    target = zarr.open_array(tmp_path / "in" / "v")
    cubed.store([function(xp, x * 2), xp.sum(x * 2, axis=0)[1:]], [target, tmp_path / "total"])
    np.testing.assert_allclose(target[...], function(np, data * 2))
    np.testing.assert_allclose(zarr.open_array(tmp_path / "total")[...], (data * 2).sum(0)[1:])


def test_a_small_result_is_never_written(make_spec, path, tmp_path):
    x = cubed.from_zarr(path, spec=make_spec())
    first, again, total = cubed.compute(y := x[1:] + 1, y, cubed.sum(y, axis=0))
    assert not (tmp_path / "work").exists()
    np.asarray(first)[...] = 0
    np.testing.assert_array_equal(again, np.asarray(x.compute())[1:] + 1)
    np.testing.assert_allclose(total, np.sum(np.asarray(again), axis=0), rtol=1e-5)


@pytest.mark.parametrize(
    ("allowed_mem", "function", "is_stored"),
    [("500MB", np.negative, False), ("100MB", np.negative, True), ("500MB", None, True)],
)
def test_a_large_result_is_written_only_for_lack_of_room_or_for_resuming(
    make_spec, tmp_path, allowed_mem, function, is_stored
):
    values = np.arange(5e6)
    x = cubed.from_array(values, chunks=500_000, spec=make_spec(allowed_mem=allowed_mem))
    y = function(x) if function else cubed.map_blocks(lambda block: -block, x, dtype=x.dtype)
    np.testing.assert_array_equal(y.compute(), -values)
    assert (tmp_path / "work").exists() == is_stored


def test_a_refusal_for_memory_names_the_line_and_what_would_fit(make_spec):
    x = cubed.from_array(np.ones((400, 400)), chunks=400, spec=make_spec(allowed_mem="1MB"))
    doubled = cubed.map_blocks(lambda block: 2 * block, x, dtype=x.dtype)
    with pytest.raises(ValueError, match=r"exceeds allowed_mem.*test_compute.py, line.*would fit"):
        doubled.compute()
