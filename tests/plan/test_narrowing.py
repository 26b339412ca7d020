"""A selection reaches the read, and changes neither values nor chunks."""

import cubed
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr

import torchcubed
from torchcubed import lazy
from torchcubed.chunks.files import Extent
from torchcubed.plan import narrowing
from torchcubed.runtime.schedule import schedule_of

LEVELS = (6, 16, 128, 256)  # a level is 128 kB, in two of Blosc's blocks


def spec_in(folder, **options):
    options = {"allowed_mem": "200MB", "compile": False} | options
    return cubed.Spec(str(folder / "work"), array_namespace=torchcubed, **options)


def is_lazy(x):
    return not isinstance(x, np.ndarray | np.generic)


def rechunked(x, rng):
    chunks = tuple(int(rng.integers(1, n + 1)) // 2 + 2 for n in x.shape)
    return x.rechunk(chunks) if is_lazy(x) else x


def by_user(x, rng):
    return cubed.map_blocks(lambda chunk: chunk + 1, x, dtype=x.dtype) if is_lazy(x) else x + 1


def any_axis(x, rng):
    return int(rng.integers(x.ndim))


def random_key(shape, rng):
    key = []
    for n in shape:
        a, b = sorted(rng.integers(n, size=2).tolist())
        step = int(rng.integers(2, 9))
        kinds = [slice(None), slice(a, b + 1), slice(a, None, step), slice(b, None, -step), a]
        key.append(kinds[rng.integers(len(kinds) - (len(shape) < 3))])
    for axis in rng.permutation(len(shape))[: rng.integers(3)]:
        key[axis] = rng.integers(shape[axis], size=4)
    return tuple(key)


def selection(x, rng):
    return np.atleast_1d(x[random_key(x.shape, rng)])


def two_selections(x, rng):
    return selection(x, rng) + selection(x, rng).sum()


STAGES = [
    lambda x, rng: x * 2 - x,
    lambda x, rng: x * np.arange(x.shape[-1]),
    lambda x, rng: x - x.max(any_axis(x, rng), keepdims=True),
    lambda x, rng: x.sum(any_axis(x, rng)) if x.ndim > 2 else x,
    lambda x, rng: x.argmax(any_axis(x, rng), keepdims=True) + x,
    lambda x, rng: x.transpose(rng.permutation(x.ndim).tolist()),
    lambda x, rng: np.cumsum(x, any_axis(x, rng)),
    lambda x, rng: np.sort(x, any_axis(x, rng)),
    lambda x, rng: np.median(x, any_axis(x, rng), keepdims=True) + x,
    lambda x, rng: np.diff(x, axis=any_axis(x, rng)) if min(x.shape) > 1 else x,
    lambda x, rng: np.concatenate([x, x[...] + 1, -x], any_axis(x, rng)),
    lambda x, rng: np.stack([x, x * 3]) if x.ndim < 4 else x,
    lambda x, rng: np.pad(x, 1, "edge"),
    lambda x, rng: np.flip(x, any_axis(x, rng)),
    lambda x, rng: x[min(1, len(x) - 1) :],
    lambda x, rng: x.reshape(*x.shape[:-2], -1) if x.ndim > 2 else x,
    lambda x, rng: x.reshape(-1, *x.shape[2:]) if x.ndim > 2 else x,
    lambda x, rng: np.searchsorted(np.arange(0, 99, 7), x) + np.isin(x, [3, 50, 71]),
    lambda x, rng: np.rint(abs(np.fft.fft(x, axis=any_axis(x, rng))) / np.pi).astype(int),
    rechunked,
    by_user,
    selection,
]


def random_program(x, seed):
    rng = np.random.default_rng(seed)
    for stage in rng.integers(len(STAGES), size=rng.integers(1, 4)):
        x = STAGES[stage](x, rng)
    return (two_selections if seed % 4 == 0 else selection)(x, rng)


@pytest.mark.parametrize("seed", range(80))
def test_random_programs_give_numpys_values(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(narrowing, "SMALLEST_NARROWED", 0)
    values = np.random.default_rng(seed).integers(99, size=(13, 9, 17))
    chunks, spec = [(5, 9, 6), (2, 4, 17), (13, 9, 17)][seed % 3], spec_in(tmp_path)
    if seed % 5:
        zarr.create_array(tmp_path / "x", data=values, chunks=chunks)
        x = cubed.from_zarr(tmp_path / "x", spec=spec)
    else:
        x = lazy.from_array(values, chunks=chunks, spec=spec)
    result = random_program(x, seed)
    chunks = result.chunks
    np.testing.assert_array_equal(result.compute(), random_program(values, seed))
    assert result.chunks == chunks


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Packed values with a gap, one time to a chunk."""
    path = tmp_path_factory.mktemp("levels") / "levels.zarr"
    rng, dims = np.random.default_rng(0), ("time", "level", "y", "x")
    values = rng.integers(1, 1000, (2, *LEVELS)).astype("f4") / 2
    values[:, 2, 3, 10, 10] = np.nan
    times = np.arange("2000-01-01", 6, dtype="M8[D]").astype("M8[ns]")
    ds = xr.Dataset({"u": (dims, values[0]), "v": (dims, values[1])}, {"time": times})
    encoding = {"chunks": (1, *LEVELS[1:]), "compressors": numcodecs.Blosc(blocksize=4096)}
    encoding |= {"dtype": "i4", "scale_factor": np.float32(0.5), "_FillValue": -1}
    ds.to_zarr(path, zarr_format=2, encoding=dict.fromkeys(ds, encoding))
    return path


@pytest.fixture
def share_read(store, monkeypatch):
    """How much of one variable's bytes have been read from the chunk files of the store."""
    sizes, read_into = [], Extent.read_into
    monkeypatch.setattr(
        Extent, "read_into", lambda self, out: (sizes.append(self.size), read_into(self, out))
    )
    return lambda: sum(sizes) / sum(each.stat().st_size for each in store.glob("u/?.0.0.0"))


STATIONS = {"y": xr.Variable("s", [3, 60, 9, 3]), "x": xr.Variable("s", [250, 0, 77, 4])}
JOBS = {
    "a box mean": (lambda ds: np.hypot(ds.u, ds.v)[:, 3, 5:40, 5:40].mean(("y", "x")), 2 / 32),
    "stations": (lambda ds: (ds.u * ds.v).isel(level=3).isel(STATIONS), 2 / 32),
    "stations on all levels": (lambda ds: (ds.u + 1).isel(STATIONS), 1 / 2),
    "listed levels": (lambda ds: (ds.u + 1).isel(level=[15, 0], y=[100, 5]), 2 / 16),
    "a stride": (lambda ds: (ds.u + 1).isel(level=slice(None, None, -4)), 4 / 16),
    "two levels apart": (lambda ds: (t := ds.u + 1)[:, 1] - t[:, 14], 2 / 16),
    "a deviation": (lambda ds: ds.u.std("time")[3], 1 / 16),
    "a transposition": (lambda ds: (ds.u + 1).transpose()[:, :, 3], 1 / 16),
    "a join": (lambda ds: xr.concat([ds.u, ds.v], "time")[:, 3], 2 / 16),
    "within a join": (lambda ds: xr.concat([ds.u, ds.v], "level")[:, 19], 1 / 16),
    "a window": (lambda ds: ds.u.rolling(time=2).mean()[:, 3], 1 / 16),
    "a scan": (lambda ds: ds.u.cumsum("time")[:, 3], 1 / 16),
    "groups": (lambda ds: ds.u.resample(time="2D").mean()[:, 3], 1 / 16),
    "a correlation": (lambda ds: xr.corr(ds.u, ds.v, "time")[3], 2 / 16),
}


@pytest.mark.parametrize("name", JOBS)
def test_xarray_reads_only_the_blocks_of_a_selection(tmp_path, store, share_read, name):
    job, share = JOBS[name]
    spec = spec_in(tmp_path, executor_name="single-threaded")  # so no task reads another's halo
    options = {"chunked_array_type": "cubed", "from_array_kwargs": {"spec": spec}}
    result = job(xr.open_zarr(store, chunks={}, **options)).compute()
    assert 0.9 * share <= share_read() <= 1.1 * share
    xr.testing.assert_allclose(result, job(xr.load_dataset(store, engine="zarr")), atol=1e-5)


def test_an_array_that_is_also_wanted_whole_is_read_once(tmp_path, store, share_read):
    doubled = cubed.from_zarr(store / "u", spec=spec_in(tmp_path)) * 2
    whole, level = cubed.compute(doubled.max((1, 2, 3)), (doubled + 1)[:, 3].max((1, 2)))
    assert share_read() == pytest.approx(1, abs=0.01)
    values = zarr.open_array(store / "u")[...] * 2
    np.testing.assert_array_equal(whole, values.max((1, 2, 3)))
    np.testing.assert_array_equal(level, values[:, 3].max((1, 2)) + 1)


def test_each_piece_of_a_cut_chunk_reads_its_own_blocks(tmp_path, store, share_read):
    x = cubed.from_zarr(store / "u", spec=spec_in(tmp_path))
    pieces = torchcubed.lazy.cutting.in_blocks(x, (1, 2, 128, 256)).max(0)
    np.testing.assert_array_equal(pieces.compute(), zarr.open_array(store / "u")[...].max(0))
    assert share_read() == pytest.approx(1, abs=0.01)


def test_a_level_needs_the_memory_of_a_level(tmp_path):
    shape, spec = (37, 721, 1440), spec_in(tmp_path, allowed_mem="2GB")
    options = {"dtype": "f4", "compressors": zarr.codecs.BloscCodec()}
    zarr.create_array(tmp_path / "x", shape=(100, *shape), chunks=(1, *shape), **options)
    level = np.sqrt(cubed.from_zarr(tmp_path / "x", spec=spec))[:, 5]
    assert cubed.plan(level).max_projected_mem - spec.reserved_mem < 4 * np.prod(shape) / 3


def test_a_chunk_that_exceeds_the_memory_is_read_by_level(tmp_path):
    spec = spec_in(tmp_path, allowed_mem="10MB", reserved_mem=0)
    values = np.arange(16 << 20, dtype="f4").reshape(1, 64, 512, 512)
    zarr.create_array(
        tmp_path / "x", data=values, chunks=values.shape, compressors=zarr.codecs.BloscCodec()
    )
    level = cubed.from_zarr(tmp_path / "x", spec=spec)[0, 40]
    np.testing.assert_array_equal(level.compute(), values[0, 40])


@pytest.mark.parametrize("job", [np.std, np.cumsum])
@pytest.mark.parametrize("allowed_mem", ["300MB", "2GB"])
def test_levels_are_cut_with_no_copy_and_one_read(tmp_path, job, allowed_mem):
    shape, spec = (37, 721, 1440), spec_in(tmp_path, allowed_mem=allowed_mem)
    options = {"dtype": "f4", "compressors": zarr.codecs.BloscCodec()}
    zarr.create_array(tmp_path / "x", shape=(4000, *shape), chunks=(1, *shape), **options)
    x = cubed.from_zarr(tmp_path / "x", spec=spec)
    result = job(np.sqrt(x), axis=0)
    plan = cubed.plan(result)
    assert plan.total_nbytes_written - result.nbytes < x.nbytes / 20
    assert plan.max_projected_mem <= spec.allowed_mem
    reads = [step.rereads.get(x.name, 0) for step in schedule_of(plan).steps.values()]
    assert max(reads) == pytest.approx(1, abs=0.05)


def test_selections_of_one_array_are_stored_apart(tmp_path, store):
    """A resumed computation would otherwise take the states of one level for another's."""
    total = cubed.from_zarr(store / "u", spec=spec_in(tmp_path)).sum(0, split_every=2)

    def stored(x):
        nodes = cubed.plan(x).dag.nodes(data="target")
        return {target.path for name, target in nodes if "-in-" in name and target is not None}

    first, second, whole = stored(total[1]), stored(total[2]), stored(total)
    assert first
    assert len(first | second | whole) == 3 * len(first)


def test_a_deviation_of_chunks_that_exceed_the_memory(tmp_path):
    values = np.random.default_rng(0).integers(99, size=(3, 24, 256, 512)).astype("f4")
    options = {"chunks": (1, *values.shape[1:]), "compressors": zarr.codecs.BloscCodec()}
    zarr.create_array(tmp_path / "x", data=values, **options)
    x = cubed.from_zarr(tmp_path / "x", spec=spec_in(tmp_path, allowed_mem="24MB", reserved_mem=0))
    np.testing.assert_allclose((x + 1).std(0).compute(), values.std(0), rtol=1e-5, atol=1e-5)
