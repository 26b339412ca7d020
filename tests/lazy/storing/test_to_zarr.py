import cubed
import numpy as np
import pytest
import zarr
from cubed.runtime.create import create_executor
from numpy.testing import assert_array_equal
from zarr.codecs import GzipCodec
from zarr.storage import MemoryStore

from tests.stores import Watched, contents
from tests.support import LONG
from torchcubed.lazy import finish_write, to_zarr

RECORDS = np.array([(1, 0.5), (2, 1.5), (3, 2.5)], [("n", "i8"), ("total", "f8")])


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (np.arange(4), np.arange(8), "shape"),
        (np.arange(8), np.arange(5), "shape"),
        (np.ones((4, 4)), np.ones((1, 4)), "shape"),
        (np.arange(4, dtype="u1"), np.arange(4) / 4, "truncate"),
        (np.ones(4), np.ones(4) * 1j, "truncate"),
        (np.ones(4, bool), np.arange(4), "truncate"),
        (np.array(["ab", "cd"]), np.array(["abc", "def"]), "truncate"),
        (np.zeros(2, "M8[s]"), np.ones(2, "M8[ns]"), "truncate"),
    ],
)
@pytest.mark.filterwarnings("ignore:The data type")
def test_a_target_that_does_not_fit_stops_every_write(tmp_path, lazy, old, new, complaint):
    root = tmp_path / "out"
    array = zarr.create_array(root / "old", data=old, chunks=(2,) * old.ndim)
    before = contents(root)
    for target in (root / "old", array):
        with pytest.raises(ValueError, match=complaint):
            cubed.to_zarr(lazy(new), target)
        with pytest.raises(ValueError, match=complaint):
            cubed.store([lazy(new), lazy(new)], [root / "fresh", target])
    assert contents(root) == before


def test_narrowing_needs_the_array_itself_and_integers_in_range(tmp_path, lazy):
    floats = zarr.create_array(tmp_path / "f", shape=4, chunks=(2,), dtype="f4")
    small = zarr.create_array(tmp_path / "i", shape=4, chunks=(2,), dtype="u1")
    with pytest.raises(ValueError, match="truncate"):
        cubed.to_zarr(lazy(np.arange(4) / 3), tmp_path / "f")
    cubed.store([lazy(np.arange(4) / 3), lazy([0, 1, 2, 255])], [floats, small])
    assert_array_equal(floats[:], (np.arange(4) / 3).astype("f4"))
    for last in (256, -1):
        with pytest.raises(ValueError, match="outside 0 to 255"):
            cubed.store(lazy([9, 9, 9, last]), small)
    assert small[:].tolist() == [0, 1, 2, 255]


def test_writing_again_keeps_the_arrays_own_chunks(tmp_path, lazy):
    for chunks in (2, 3, 7):
        cubed.to_zarr(lazy(np.arange(7) * chunks, chunks), tmp_path / "a")
        array = zarr.open_array(tmp_path / "a")
        assert (array.chunks, array[:].tolist()) == ((2,), list(range(0, 7 * chunks, chunks)))


def test_records_and_scalars_are_written_again(tmp_path, lazy):
    for records in (RECORDS, RECORDS[::-1]):
        cubed.store([lazy(records), lazy(records["n"])[0]], [tmp_path / "r", tmp_path / "s"])
        assert_array_equal(zarr.open_group(tmp_path / "r")["total"][:], records["total"])
        assert zarr.open_array(tmp_path / "s")[()] == records["n"][0]
    with pytest.raises(ValueError, match="shape"):
        cubed.to_zarr(lazy(RECORDS[:2]), tmp_path / "r")


@pytest.mark.parametrize("seed", range(500 if LONG else 30))
def test_any_region_writes_each_stored_chunk_once(lazy, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 14, rng.integers(1, 3))
    chunks = rng.integers(1, 5, shape.size)
    shards = tuple((chunks * rng.integers(1, 4, shape.size)).tolist()) if seed % 2 else None
    starts = rng.integers(0, shape) * (seed % 5 > 0)
    stops = rng.integers(starts + 1, shape + 1) if seed % 5 else shape
    region = tuple(map(slice, starts.tolist(), stops.tolist()))
    expected, store = rng.random(shape), Watched(MemoryStore())
    target = zarr.create_array(store, data=expected, chunks=tuple(chunks.tolist()), shards=shards)
    store.writes.clear()
    values = rng.random(stops - starts)
    cubed.store(-lazy(values, tuple(rng.integers(1, 13, shape.size).tolist())), target, region)
    expected[region] = -values
    assert_array_equal(target[...], expected)
    assert set(store.writes.values()) == {1}


@pytest.mark.parametrize("optimize", [True, False])
def test_a_region_of_the_plans_own_input_shares_no_temporary_chunk(tmp_path, lazy_spec, optimize):
    work, values = Watched(MemoryStore()), np.arange(14)
    target = zarr.create_array(tmp_path / "a", data=values, chunks=(4,))
    x = cubed.from_array(target, spec=lazy_spec(intermediate_store=work))
    cubed.store(x[:11] * 2, target, np.s_[1:12,], optimize_graph=optimize)
    assert target[:].tolist() == [0, *range(0, 22, 2), 12, 13]
    assert set(work.writes.values()) <= {1}


def test_a_small_region_of_a_huge_array_needs_little_memory(tmp_path, lazy_spec):
    target = zarr.create_array(tmp_path / "a", shape=(10**6, 100), chunks=(100, 100), dtype=float)
    target[:200] = 1
    x = cubed.from_array(target, spec=lazy_spec(allowed_mem="2MB"))
    cubed.store(x[:3] + 1, target, np.s_[500_099:500_102,])
    assert target[500_098:500_103, 0].tolist() == [0, 2, 2, 2, 0]


def test_the_result_of_a_region_write_is_the_whole_target(tmp_path, lazy):
    zarr.create_array(tmp_path / "a", data=np.arange(7), chunks=(3,))
    for optimize in (True, False):
        stored = to_zarr(lazy([10, 20]), tmp_path / "a", region=(slice(-5, -3),), compute=False)
        assert (stored + 1).compute(optimize_graph=optimize).tolist() == [1, 2, 11, 21, 5, 6, 7]


@pytest.mark.parametrize("region", [np.s_[0:4:2,], np.s_[0:3,], np.s_[7:9,], (0,), np.s_[:2, :2]])
def test_bad_regions(tmp_path, lazy, region):
    target = zarr.create_array(tmp_path / "a", shape=8, chunks=(2,), dtype=int)
    with pytest.raises(ValueError, match=r"[Rr]egion"):
        to_zarr(lazy([1, 2]), target, region=region)


def test_cubeds_to_zarr_keeps_its_refusal_of_unaligned_regions(tmp_path, lazy):
    target = zarr.create_array(tmp_path / "a", shape=8, chunks=(2,), dtype=int)
    with pytest.raises(ValueError, match=r"does not align.*lazy\.to_zarr"):
        cubed.to_zarr(lazy([1, 2]), target, region=np.s_[1:3,])


def test_regions_of_one_array_in_one_call(lazy):
    target = zarr.create_array(MemoryStore(), shape=6, chunks=(2,), dtype=int)
    x, regions = lazy([1, 2, 3]), [np.s_[:3,], np.s_[3:,]]
    cubed.store([x, x], [target] * 2, regions, executor=create_executor("threads"))
    assert target[:].tolist() == [1, 2, 3, 1, 2, 3]
    with pytest.raises(ValueError, match="same chunk or shard"):
        cubed.store([x, x], [target] * 2, regions, executor=create_executor("processes"))
    with pytest.raises(ValueError, match="same elements"):
        cubed.store([x, x], [target] * 2, [np.s_[:3,], np.s_[2:5,]])


def test_a_region_that_starts_inside_a_shard_of_icechunk(tmp_path, lazy):
    from cubed.icechunk import store_icechunk
    from icechunk import Repository, local_filesystem_storage

    repository = Repository.create(local_filesystem_storage(str(tmp_path / "repository")))
    session = repository.writable_session("main")
    zarr.create_array(session.store, name="a", data=np.full(16, -1), chunks=(2,), shards=(8,))
    session.commit("Add the array")
    session = repository.writable_session("main")
    target = zarr.open_array(session.fork().store, path="a")
    workers = create_executor("processes", {"max_workers": 1})
    changes = store_icechunk(
        sources=lazy(np.arange(11)), targets=target, regions=np.s_[3:14,], executor=workers
    )
    session.merge(changes)
    assert zarr.open_array(session.store, path="a")[:].tolist() == [-1] * 3 + [*range(11), -1, -1]


@pytest.mark.skipif(
    not hasattr(zarr.Array, "write_chunk_sizes"), reason="rectilinear grids need zarr 3.2"
)
def test_a_rectilinear_target(tmp_path, lazy):
    values, store = np.arange(64).reshape(8, 8), Watched(zarr.storage.LocalStore(tmp_path / "a"))
    with zarr.config.set({"array.rectilinear_chunks": True}):
        target = zarr.create_array(store, shape=(8, 8), chunks=[[1, 5, 2], [7, 1]], dtype=int)
        store.failing = {"c/2/1"}
        with pytest.raises(OSError, match="c/2/1"):
            cubed.store(lazy(values), target)
        store.failing.clear()
        store.writes.clear()
        cubed.store(lazy(values), target, resume=True)
        assert_array_equal(target[...], values)
        assert set(store.writes.values()) == {1}
        values[2:7, 3:] *= -1
        to_zarr(lazy(values[2:7, 3:]), tmp_path / "a", region=np.s_[2:7, 3:])
        assert_array_equal(target[...], values)
        to_zarr(lazy(values), tmp_path / "b", chunks=[[3, 5], [2, 6]])
        assert_array_equal(zarr.open_array(tmp_path / "b")[...], values)


def test_zarrs_options(tmp_path, lazy):
    values = np.arange(35.0).reshape(5, 7)
    options = {
        "chunks": (1, -1),
        "shards": (3, 7),
        "compressors": GzipCodec(level=2),
        "dimension_names": ["y", "x"],
        "fill_value": np.nan,
    }
    cubed.to_zarr(lazy(values), tmp_path / "g", "a", attributes={"units": "K"}, **options)
    to_zarr(lazy(values) + 1, zarr.open_group(tmp_path / "g"), "a", attributes={"n": 2}, **options)
    array = zarr.open_array(tmp_path / "g/a")
    assert_array_equal(array[...], values + 1)
    assert (array.chunks, array.shards, array.compressors) == (
        (1, 7),
        (3, 7),
        (GzipCodec(level=2),),
    )
    assert array.metadata.dimension_names == ("y", "x")
    assert array.attrs.asdict() == {"units": "K", "n": 2}
    assert np.isnan(array.fill_value)
    with pytest.raises(ValueError, match=r"shards=\(3, 7\).*overwrite=True"):
        to_zarr(lazy(values), tmp_path / "g/a", shards=(4, 4))
    to_zarr(lazy(values), tmp_path / "g/a", zarr_format=2, overwrite=True)
    array = zarr.open_array(tmp_path / "g/a")
    assert array.metadata.zarr_format == 2
    assert_array_equal(array[...], values)


def test_a_refused_overwrite_deletes_nothing(tmp_path, lazy, lazy_spec):
    root = tmp_path / "g"
    to_zarr(lazy([1, 2, 3]), root, "a")
    before, x = contents(root), lazy([1.5])
    with pytest.raises(ValueError, match="group"):
        to_zarr(x, root, overwrite=True)
    with pytest.raises(ValueError, match="dimension_names"):
        to_zarr(x, root, "a", overwrite=True, dimension_names=["y", "x"])
    with pytest.raises(TypeError, match="compressors="):
        to_zarr(x, root, "a", overwrite=True, compressor=None)
    with pytest.raises(ValueError, match="allowed_mem"):
        big = cubed.ones(10**6, chunks=10**6, spec=lazy_spec(allowed_mem="1MB"))
        to_zarr(big, root, "a", overwrite=True)
    later = to_zarr(x, root, "a", overwrite=True, compute=False)
    assert contents(root) == before
    _, old = cubed.compute(later, -cubed.from_zarr(root / "a", spec=x.spec))
    assert old.tolist() == [-1, -2, -3]
    assert zarr.open_array(root / "a")[:].tolist() == [1.5]
    to_zarr(-x, root, "a", overwrite=True, resume=True)
    assert zarr.open_array(root / "a")[:].tolist() == [-1.5]


def test_a_path_that_was_taken_after_the_plan_was_built(tmp_path, lazy):
    later = to_zarr(lazy([1.5, 2.5]), tmp_path / "a", compute=False)
    to_zarr(lazy([1, 2]), tmp_path / "a")
    with pytest.raises(ValueError, match="since this plan was built"):
        later.compute()
    assert zarr.open_array(tmp_path / "a")[:].tolist() == [1, 2]


def test_overwriting_the_plans_own_input(tmp_path, lazy_spec):
    spec, store = lazy_spec(), Watched(zarr.storage.LocalStore(tmp_path / "a"))
    zarr.create_array(store, data=np.arange(6), chunks=(2,))
    x = cubed.from_zarr(tmp_path / "a", spec=spec)
    to_zarr(x[1:] * 2, f"file://{tmp_path}/a", overwrite=True)
    assert zarr.open_array(store)[:].tolist() == [2, 4, 6, 8, 10]
    assert not list(tmp_path.glob("work/staged-*"))

    store.failing = {"c/1"}
    with pytest.raises(OSError, match="c/1") as caught:
        to_zarr(cubed.from_zarr(tmp_path / "a", spec=spec) + 1, store, overwrite=True)
    assert f"finish_write({str(tmp_path / 'a')!r})" in caught.value.__notes__[-1]
    assert finish_write(tmp_path / "a")
    assert zarr.open_array(tmp_path / "a")[:].tolist() == [3, 5, 7, 9, 11]


@pytest.mark.parametrize("name", ["run#1", "what?", "a;b"])
def test_a_path_as_text_is_not_read_as_a_url(tmp_path, lazy, lazy_spec, name):
    path = str(tmp_path / "out" / name)
    stored = to_zarr(lazy([1, 2, 3]), path, compute=False)
    assert stored.compute().tolist() == [1, 2, 3]
    to_zarr(cubed.from_zarr(path, spec=lazy_spec()) + 1, path)
    assert [each.name for each in (tmp_path / "out").iterdir()] == [name]
    assert zarr.open_array(tmp_path / "out" / name)[:].tolist() == [2, 3, 4]
