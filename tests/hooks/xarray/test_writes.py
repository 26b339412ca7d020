"""xarray's writers onto their own sources, and what they leave when they fail."""

import re

import cubed
import dask
import numpy as np
import pytest
import xarray as xr
import zarr
from xarray.testing import assert_identical

import torchcubed
from tests.stores import contents

pytestmark = pytest.mark.filterwarnings("error:Object at", "ignore:Consolidated", "ignore:The data")

WHOLE = xr.Dataset(
    {"a": (("t", "x"), np.arange(1.0, 13).reshape(6, 2)), "scale": ((), 2.5)},
    {
        "t": np.arange("2000-01-01", "2000-01-07", dtype="M8[D]").astype("M8[ns]"),
        "x": ["east", "west"],
        "note": ("x", np.array(["a", "bc"], object)),
    },
    {"title": "winds"},
)
FIRST, REST = WHOLE.isel(t=slice(3)), WHOLE.isel(t=slice(3, None))


@pytest.fixture
def spec(make_spec):
    return make_spec(executor_name="single-threaded")


def lazy(dataset, spec, fails_at=None):
    def fail(chunk):
        if float(chunk[0, 0]) == fails_at:
            raise ZeroDivisionError("the task's own error")
        return chunk

    x = cubed.map_blocks(fail, cubed.from_array(dataset.a.values, (1, 2), spec=spec), dtype=float)
    return dataset.assign(a=dataset.a.copy(data=x))


def doubled(store, spec, opener=xr.open_zarr, **options):
    opened = opener(store, chunks=None, **options).drop_encoding()
    chunked = opener(store, chunks={}, from_array_kwargs={"spec": spec}, **options)
    return opened.assign(a=chunked.a.copy(data=chunked.a.data * 2).variable)


def read(store, **options):
    return xr.open_zarr(store, chunks=None, **options).load()


@pytest.fixture(params=["path", "format 2", "memory", "url", "icechunk"])
def place(request, tmp_path):
    """A store, and the options that every write to it needs."""
    if request.param == "icechunk":
        from icechunk import Repository, in_memory_storage

        store = Repository.create(in_memory_storage()).writable_session("main").store
        return store, {"consolidated": False}
    others = {"memory": zarr.storage.MemoryStore(), "url": f"memory://{tmp_path.name}/s"}
    version = 2 if request.param == "format 2" else 3
    return others.get(request.param, tmp_path / "s"), {"zarr_format": version}


@pytest.mark.parametrize("compute", [True, False])
def test_each_mode_fails_and_then_succeeds(place, spec, compute):
    store, always = place
    always["group"] = "g"

    def write(dataset, **options):
        later = dataset.to_zarr(store, compute=compute, **always, **options)
        compute or later.compute()

    with pytest.raises(ZeroDivisionError):
        write(lazy(FIRST, spec, 5), encoding={"a": {"chunks": (2, 2)}})
    write(lazy(FIRST, spec), encoding={"a": {"chunks": (2, 2)}}, mode=None if compute else "w")
    with pytest.raises(ZeroDivisionError):
        write(lazy(REST, spec, 11).assign(b=REST.scale).assign_attrs(n=1), append_dim="t")
    assert_identical(read(store, **always), FIRST)
    write(lazy(REST, spec), append_dim="t")
    assert_identical(read(store, **always), WHOLE)
    for times, mode in [(2, "r+"), (4, "a"), (8, "w")]:
        write(doubled(store, spec, **always), mode=mode)
        assert_identical(read(store, **always), WHOLE.assign(a=WHOLE.a * times))


def test_a_failed_replacement_leaves_the_old_store(place, spec):
    store, always = place
    FIRST.to_zarr(store, **always)
    with pytest.raises(ZeroDivisionError):
        lazy(WHOLE, spec, 11).to_zarr(store, mode="w", **always)
    assert_identical(read(store, **always), FIRST)
    with pytest.raises(FileExistsError):
        lazy(WHOLE, spec).to_zarr(store, **always)


def test_a_template_shows_nothing_of_a_failed_append(tmp_path, spec):
    FIRST.to_zarr(tmp_path / "s", encoding={"a": {"chunks": (2, 2)}})
    with pytest.raises(ZeroDivisionError):
        lazy(REST, spec, 11).to_zarr(tmp_path / "s", append_dim="t")
    lazy(REST, spec).to_zarr(tmp_path / "s", append_dim="t", compute=False)
    assert_identical(read(tmp_path / "s"), WHOLE.assign(a=WHOLE.a.where(WHOLE.a < 7)))


def test_a_job_adds_a_variable_while_another_does(tmp_path, spec):
    class Meanwhile(cubed.Callback):
        def on_compute_end(self, event):
            lazy(WHOLE, spec).rename(a="c").to_zarr(tmp_path / "s", mode="a")

    WHOLE.to_zarr(tmp_path / "s")
    options = {"callbacks": [Meanwhile()]}
    lazy(WHOLE, spec).rename(a="b").to_zarr(
        tmp_path / "s", mode="a", chunkmanager_store_kwargs=options
    )
    assert_identical(read(tmp_path / "s", consolidated=True), WHOLE.assign(b=WHOLE.a, c=WHOLE.a))


def test_delayed_writes_that_are_computed_together_read_the_old_values(tmp_path, spec):
    WHOLE.to_zarr(tmp_path / "s")
    twice = doubled(tmp_path / "s", spec)
    dask.compute(
        twice.to_zarr(tmp_path / "s", mode="r+", compute=False),
        twice.to_zarr(tmp_path / "copy", compute=False),
        twice.to_netcdf(tmp_path / "copy.nc", compute=False),
        scheduler="sync",
    )
    for result in (
        read(tmp_path / "s"),
        read(tmp_path / "copy"),
        xr.load_dataset(tmp_path / "copy.nc"),
    ):
        np.testing.assert_array_equal(result.a, WHOLE.a * 2)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_zip_file(tmp_path, spec):
    with zarr.storage.ZipStore(tmp_path / "s.zip", mode="w") as store:
        lazy(WHOLE, spec).to_zarr(store)
    with zarr.storage.ZipStore(tmp_path / "s.zip") as store:
        assert_identical(read(store), WHOLE)


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf", "scipy"])
def test_a_netcdf_file_is_whole_or_untouched(tmp_path, spec, engine):
    (folder := tmp_path / "files").mkdir()
    WHOLE.to_netcdf(path := folder / "a.nc", engine=engine)
    path.chmod(0o640)
    before = contents(folder)
    for target, mode in [(path, "w"), (path, "a"), (folder / "new.nc", "w")]:
        with pytest.raises(ZeroDivisionError):
            lazy(WHOLE, spec, 11).to_netcdf(target, mode=mode, engine=engine)
    with pytest.raises(ZeroDivisionError):
        parts = [lazy(FIRST, spec), lazy(REST, spec, 11)]
        xr.save_mfdataset(parts, [path, folder / "b.nc"], engine=engine)
    assert contents(folder) == before
    for times, mode in [(2, "w"), (4, "a")]:
        doubled(path, spec, xr.open_dataset, engine=engine).to_netcdf(path, mode, engine=engine)
        np.testing.assert_array_equal(xr.load_dataset(path, engine=engine).a, WHOLE.a * times)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_tree_replaces_the_netcdf_file_that_it_reads(tmp_path, spec):
    xr.DataTree.from_dict({"g": WHOLE[["a"]]}).to_netcdf(tmp_path / "a.nc")
    tree = xr.open_datatree(tmp_path / "a.nc", chunks={"t": 2}, from_array_kwargs={"spec": spec})
    (tree + 1).to_netcdf(tmp_path / "a.nc", compute=False).compute()
    np.testing.assert_array_equal(xr.load_dataset(tmp_path / "a.nc", group="g").a, WHOLE.a + 1)


def test_variables_are_planned_in_one_order_so_that_processes_share_kernels(make_spec, tmp_path):
    zarr.create_array(tmp_path / "in.zarr", data=np.ones((4, 6)), chunks=(2, 2))
    values = cubed.from_zarr(tmp_path / "in.zarr", spec=make_spec())
    ds = xr.Dataset({name: (("x", "y"), values + n) for n, name in enumerate("fdbace")})
    with torchcubed.Report() as report:
        ds.to_zarr(tmp_path / "out.zarr", consolidated=False)
    names = re.findall(r"out\.zarr/(\w)", str(report))
    assert len(names) >= 3
    assert names in (list("abcdef")[: len(names)], list("fedcba")[: len(names)])
