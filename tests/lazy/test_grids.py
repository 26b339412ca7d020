"""Arrays with uneven chunks: their boundaries beside Dask's, their storage, and their plans."""

import pickle

import cubed
import numpy as np
import pytest
import zarr

import torchcubed
from tests.plan.test_planner import steps_of
from tests.support import stored
from torchcubed import lazy
from torchcubed.lazy.dispatch.results import as_numpy

da = pytest.importorskip("dask.array")

VALUES = np.random.default_rng(0).random((12, 7))
CHUNKS = ((3, 5, 1, 3), (2, 4, 1))


def from_first(block):
    return block - block[:1, :1]


def shift(block):
    return np.roll(block, 1, 0) - block[-1:]


def placed(block, block_info=None):
    return np.full_like(block, sum(start for start, _ in block_info[0]["array-location"]))


def assigned(x):
    x = x + 0
    x[2:7, 1] = 5
    return x


def known(x):
    return x.compute_chunk_sizes() if isinstance(x, da.Array) else x


# Each takes Dask's namespace or ours, an array in CHUNKS, and a maker of others.
CALLS = {
    "from_array": lambda xp, x, new: x,
    "rechunk": lambda xp, x, new: new(4).rechunk(((1, 7, 4), (5, 2))),
    "rechunk one axis": lambda xp, x, new: x.rechunk({1: -1}),
    "rechunk to the longest": lambda xp, x, new: x.rechunk((5, 4)),
    "concatenate": lambda xp, x, new: np.concatenate([new(5), new(5)[:3], new(5)]),
    "concatenate other cuts": lambda xp, x, new: np.concatenate([x, new(((4, 8), (3, 4)))]),
    "concatenate NumPy's": lambda xp, x, new: np.concatenate([x, VALUES], 1),
    "concatenate many": lambda xp, x, new: np.concatenate([x[: 1 + i % 5] for i in range(40)]),
    "stack": lambda xp, x, new: np.stack([x, x + 1], 1),
    "slice": lambda xp, x, new: new(4)[1:11, 2:],
    "slice of uneven": lambda xp, x, new: x[2:10],
    "stride": lambda xp, x, new: new(5)[1::2, ::3],
    "flip": lambda xp, x, new: x[::-1],
    "backward stride": lambda xp, x, new: x[10:1:-2],
    "mask": lambda xp, x, new: known(x[x[:, 0] != VALUES[4, 0]]),
    "pointwise": lambda xp, x, new: np.sqrt(x) * VALUES + x[0],
    "pointwise other cuts": lambda xp, x, new: x + new((4, 3)),
    "where": lambda xp, x, new: np.where(x > 0.5, x, 0).astype("f4"),
    "transpose": lambda xp, x, new: x.T[None],
    "cumsum": lambda xp, x, new: np.cumsum(x, 0),
    "mean": lambda xp, x, new: x.mean(1),
    "anomaly": lambda xp, x, new: x - x.mean(0, keepdims=True),
    "argmax": lambda xp, x, new: x.argmax(1),
    "broadcast_to": lambda xp, x, new: np.broadcast_to(x, (1, 12, 7)),
    "zeros_like": lambda xp, x, new: np.zeros_like(x),
    "assignment": lambda xp, x, new: assigned(x),
    "blocks": lambda xp, x, new: x.blocks[[2, 0], 1:],
    "map_blocks": lambda xp, x, new: xp.map_blocks(from_first, x * 2, dtype="f8"),
    "map_blocks of a join": lambda xp, x, new: xp.map_blocks(
        from_first, np.concatenate([new(5), new(5)])[1:], dtype="f8"
    ),
    "block_info": lambda xp, x, new: xp.map_blocks(placed, x, dtype="f8"),
    "map_blocks(chunks=)": lambda xp, x, new: xp.map_blocks(
        lambda block: block[::2], x, dtype="f8", chunks=((2, 3, 1, 2), (2, 4, 1))
    ),
    "map_overlap": lambda xp, x, new: xp.map_overlap(
        shift, x, depth={0: 1}, boundary="periodic", trim=True, dtype="f8"
    ),
    "map_overlap to the ends": lambda xp, x, new: xp.map_overlap(
        shift, x, depth=1, boundary="none", trim=True, dtype="f8"
    ),
    "apply_gufunc": lambda xp, x, new: xp.apply_gufunc(
        lambda block: block.sum(-1) - block.max(), "(i)->()", x.rechunk({1: -1}), output_dtypes="f8"
    ),
}


@pytest.fixture
def x(lazy_spec):
    return cubed.from_array(VALUES, chunks=CHUNKS, spec=lazy_spec())


@pytest.mark.parametrize("name", CALLS)
def test_chunks_and_values_are_dasks(name, x):
    theirs = CALLS[name](da, da.from_array(VALUES, CHUNKS), lambda c: da.from_array(VALUES, c))
    ours = CALLS[name](lazy, x, lambda chunks: cubed.from_array(VALUES, chunks, spec=x.spec))
    assert ours.chunks == theirs.chunks
    np.testing.assert_allclose(ours.compute(), theirs.compute(scheduler="synchronous"), atol=1e-6)


def test_a_difference_of_slices_has_no_slivers(lazy_spec):
    x = cubed.from_array(VALUES, chunks=4, spec=lazy_spec())
    assert (x[1:] - x[:-1]).chunks[0] == (4, 4, 3)


@pytest.mark.parametrize("dtype", ["f4", "M8[s]", "U3", object, [("a", "i2"), ("b", "f8")]])
def test_uneven_chunks_are_stored_and_read_back(dtype, lazy_spec):
    values = np.arange(60 * 7).reshape(60, 7).astype("U3" if dtype is object else dtype)
    values, chunks = values.astype(dtype), ((1, 50, 2, 1, 6), (2, 4, 1))
    x = cubed.from_array(values, chunks=chunks, spec=lazy_spec())[::-1][::-1]
    np.testing.assert_array_equal(as_numpy(x.compute(optimize_graph=False)), values)
    kept = torchcubed.persist(x)
    assert kept.chunks == chunks
    np.testing.assert_array_equal(as_numpy(kept.compute()), values)


def test_one_long_chunk_does_not_pad_the_short_ones(lazy_spec):
    x = cubed.from_array(np.arange(1100), chunks=((1000, *[1] * 100),), spec=lazy_spec())
    assert x._zarray.nbytes < 2 * x.nbytes


def test_a_zarr_target_is_regular(x, tmp_path):
    cubed.to_zarr(x + 1, str(tmp_path / "a.zarr"))
    target = zarr.open_array(tmp_path / "a.zarr")
    assert target.chunks == (5, 4)
    np.testing.assert_array_equal(target[:], VALUES + 1)


def test_an_uneven_array_pickles(x):
    y = pickle.loads(pickle.dumps(x.cumsum(0)))
    assert y.chunks == CHUNKS
    np.testing.assert_allclose(y[1:].compute(), VALUES.cumsum(0)[1:])


@pytest.mark.slow
def test_processes_share_uneven_scratch(lazy_spec):
    spec = lazy_spec(executor_name="processes", executor_options={"max_workers": 1})
    y = cubed.from_array(VALUES, chunks=CHUNKS, spec=spec) + 1
    np.testing.assert_allclose(
        (y - y.mean(0)).compute(optimize_graph=False), VALUES - VALUES.mean(0)
    )


def test_a_resumed_computation_reuses_uneven_chunks(x):
    calls, failures = [], [RuntimeError("interrupted")] * 9

    def counted(block):
        calls.append(block.shape)
        return block + 1

    def failing(block):
        if failures:
            raise failures.pop()
        return block

    y = lazy.map_blocks(failing, lazy.map_blocks(counted, x, dtype="f8"), dtype="f8")
    with pytest.raises(RuntimeError, match="interrupted"):
        y.compute(optimize_graph=False)
    failures.clear()
    np.testing.assert_array_equal(y.compute(optimize_graph=False, resume=True), VALUES + 1)
    assert len(calls) == x.npartitions


def test_cubeds_own_functions_take_uneven_chunks(x):
    found = cubed.core.ops.arg_reduction(x, np.argmax, axis=0)
    np.testing.assert_array_equal(found.compute(), VALUES.argmax(0))
    total = cubed.core.ops.reduction(x, np.sum, axis=1, dtype=x.dtype)
    np.testing.assert_allclose(total.compute(), VALUES.sum(1))


@pytest.mark.parametrize(
    "job",
    [
        lambda x: np.cumsum(x * 2, 0).astype("c16").real.std(0),
        lambda x: np.sort(x + x[:, :1], 0),
        lambda x: np.cumsum(np.diff(x * 2, axis=0), 0).argmax(0),
        lambda x: np.median(np.concatenate([x, x[3:] + 1]), 0),
    ],
)
def test_uneven_chunks_are_cut_to_a_tight_bound(job, lazy_spec, tmp_path):
    values = np.random.default_rng(0).random((60, 50, 40)).astype("f4")
    source = stored(tmp_path / "a.zarr", values, (10, 30, 25))
    x = cubed.from_zarr(source, spec=lazy_spec(allowed_mem="500kB"))[3:, 4:, 7:]
    np.testing.assert_allclose(job(x).compute(), job(values[3:, 4:, 7:]), rtol=1e-4)


class Unread:
    """A month of packed maps, for plans alone."""

    dtype, ndim = np.dtype("i2"), 3

    def __init__(self, days):
        self.shape = (days, 721, 1440)

    def __getitem__(self, key):
        raise AssertionError("planning read a file")


@pytest.mark.parametrize(
    "job",
    [
        lambda x, _: x.mean(0),
        lambda x, _: x.cumsum(0),
        lambda x, _: x[1:] - x[:-1],
        lambda x, _: x - x.mean(0),
        lambda x, _: x.argmax(0),
        lambda x, path: cubed.to_zarr(x, path, compute=False),
    ],
)
def test_many_files_that_each_need_unpacking_are_not_stored(job, lazy_spec, tmp_path):
    spec = lazy_spec(allowed_mem="2GB")
    files = [Unread((31, 28, 30)[month % 3]) for month in range(60)]
    packed = [cubed.from_array(each, chunks=(31, 361, 720), spec=spec) for each in files]
    x = np.concatenate([each.astype("f4") * (1 + n) + n for n, each in enumerate(packed)])
    *earlier, _ = steps_of(job(x, str(tmp_path / "a.zarr")))
    scratch = sum(step.variables[name].nbytes for step in earlier for name in step.outputs)
    assert scratch < 0.05 * x.nbytes


def test_a_loop_of_concatenations_stays_shallow(x):
    joined = x[:1]
    for index in range(1, 120):
        joined = np.concatenate([joined, x[: 1 + index % 3]])
    assert sum(op.label == "concat" for step in steps_of(joined) for op in step.ops) < 30
    wanted = np.concatenate([VALUES[: 1 + index % 3] for index in range(120)])
    np.testing.assert_array_equal(joined.compute(), wanted)
