"""Opening and writing Zarr and netCDF through xarray."""

import cubed
import dask
import numpy as np
import pytest
import xarray as xr
import zarr
from xarray.backends.zarr import ZarrArrayWrapper

import torchcubed
from tests.hooks.xarray.census import CHUNKS, Computations, dataset

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore::RuntimeWarning")

PACKED = {"dtype": "int16", "scale_factor": 0.001, "add_offset": 0.5, "_FillValue": -999}
F32 = np.float32
ENCODED = {
    "plain": ("f4", {"_FillValue": np.nan}),
    "filled": ("f4", {"_FillValue": F32(7)}),
    "filled_integers": ("i2", {"_FillValue": 7}),
    "wide_integers": ("i4", {"_FillValue": 7, "missing_value": 9}),
    "packed": ("i2", {"_FillValue": 7, "scale_factor": 0.0137, "add_offset": 273.15}),
    "scaled": ("i2", {"scale_factor": F32(0.0137)}),
    "packed_float32": ("i2", {"_FillValue": 7, "scale_factor": F32(0.1), "add_offset": F32(0.3)}),
    "shifted": ("u1", {"add_offset": 0.1}),
    "unsigned": ("i1", {"_Unsigned": "true", "_FillValue": np.int8(-7), "scale_factor": 0.5}),
    "signed": ("u2", {"_Unsigned": "false"}),
    "big_endian": (">i2", {"_FillValue": 7, "scale_factor": 0.0137}),
    "big_endian_floats": (">f8", {}),
    "booleans": ("i1", {"dtype": "bool"}),
}


@pytest.fixture
def ours(lazy_spec):
    return {"from_array_kwargs": {"spec": lazy_spec()}}


@pytest.fixture
def lazy(ours):
    return dataset().chunk(CHUNKS, **ours)


def is_lazy(ds):
    return all(isinstance(each.data, cubed.Array) for each in ds.data_vars.values())


def assert_identical(actual, expected):
    actual = actual.compute()
    xr.testing.assert_identical(actual, expected)
    assert dict(actual.dtypes) == dict(expected.dtypes)


@pytest.mark.filterwarnings("ignore:.*multiple fill values")
@pytest.mark.parametrize(("engine", "chunks"), [("zarr", {}), ("zarr", {"x": 8}), ("netcdf4", 3)])
def test_decoding_is_exact_and_on_torch(ours, tmp_path, monkeypatch, engine, chunks):
    numbers = np.arange(-14, 16).reshape(3, 10)
    raw = {k: (["y", "x"], numbers.astype(dtype), attrs) for k, (dtype, attrs) in ENCODED.items()}
    if engine == "zarr":
        encoding = {name: {"chunks": (2, 4)} for name in raw}
        xr.Dataset(raw).to_zarr(tmp_path / "in", encoding=encoding, zarr_format=2)
    else:
        xr.Dataset(raw).to_netcdf(tmp_path / "in", engine=engine)
    expected = xr.load_dataset(tmp_path / "in", engine=engine)
    monkeypatch.delattr(ZarrArrayWrapper, "__getitem__")  # so xarray's own reads would fail
    with xr.open_dataset(tmp_path / "in", engine=engine, chunks=chunks, **ours) as opened:
        assert is_lazy(opened)
        with torchcubed.Report() as report:
            assert_identical(opened, expected)
    assert report.fallbacks == []


def test_a_variable_that_needs_no_decoding_is_the_stored_array(ours, tmp_path):
    dataset().to_zarr(tmp_path / "in", encoding={"a": {"chunks": (9, 3, 5)}})
    x = xr.open_zarr(tmp_path / "in", **ours).a.data
    assert isinstance(x._zarray, zarr.Array)
    assert x.chunksize == (9, 3, 5)


def test_what_was_selected_or_changed_before_chunking_is_kept(ours, tmp_path):
    dataset().to_zarr(tmp_path / "in", encoding={"a": PACKED})
    opened = xr.open_zarr(tmp_path / "in", chunks=None, **ours)
    assert not opened.chunks
    opened["b"][0] = 5
    for view in (opened, opened.isel(time=slice(3, 9), x=[3, 1]), opened.transpose("x", ...)):
        assert_identical(view.chunk(time=4, **ours), view.compute())


def test_a_spec_is_enough_and_a_large_variable_is_cut(lazy_spec, tmp_path):
    values = np.arange(2.0**18).reshape(2**9, -1)
    xr.DataArray(values, dims=["y", "x"], name="v").to_netcdf(tmp_path / "in.nc")
    ours = {"from_array_kwargs": {"spec": lazy_spec(allowed_mem="2MB")}}
    with xr.open_dataset(tmp_path / "in.nc", **ours) as ds:
        assert is_lazy(ds)
        assert ds.v.sum().compute() == values.sum()
        np.testing.assert_array_equal(ds.v.chunk(y=-1).max("y"), values.max(0))
    with xr.open_dataarray(tmp_path / "in.nc", chunks="auto", **ours) as da:
        assert da.max().compute() == values.max()


@pytest.mark.parametrize("parallel", [False, True])
def test_many_files_of_unequal_lengths(lazy, ours, tmp_path, parallel):
    parts = [lazy.isel(time=part) for part in (slice(4), slice(4, 15), slice(15, None))]
    paths = [tmp_path / f"{index}.nc" for index in range(3)]
    if parallel:
        xr.save_mfdataset(parts, paths, compute=False).compute()
    else:
        xr.save_mfdataset(parts, paths)
    with Computations() as building:
        opened = xr.open_mfdataset(paths, parallel=parallel, **ours)
    with opened:
        assert is_lazy(opened) and not building.count
        assert_identical(opened, dataset())


@pytest.mark.parametrize("engine", ["zarr", "netcdf4"])
def test_a_calendar_without_leap_years_and_its_bounds(ours, tmp_path, engine):
    dates = xr.date_range("2000-02-20", periods=24, calendar="noleap", use_cftime=True)
    ds = dataset().assign_coords(time=dates[:-1])
    ds["time_bounds"] = ["time", "side"], np.stack([dates[:-1], dates[1:]], -1)
    ds.time.attrs["bounds"] = "time_bounds"
    ds.time.encoding["units"] = "days since 2000-01-01"
    write = xr.Dataset.to_zarr if engine == "zarr" else xr.Dataset.to_netcdf
    write(ds, tmp_path / "in")
    for chunks in ({"time": 23}, "auto"):
        with xr.open_dataset(tmp_path / "in", engine=engine, chunks=chunks, **ours) as opened:
            assert is_lazy(opened)
            assert_identical(opened, ds)
    with xr.open_dataset(tmp_path / "in", engine=engine, **ours) as opened:
        write(torchcubed.persist(opened.chunk(time=9)), tmp_path / "out")
        means = [each.resample(time="MS").mean().compute() for each in (opened, ds)]
    xr.testing.assert_allclose(*means, atol=1e-6)
    assert_identical(xr.load_dataset(tmp_path / "out", engine=engine), ds)


@pytest.mark.parametrize("engine", ["zarr", "netcdf4", "h5netcdf", "scipy"])
def test_what_is_written_is_what_xarray_writes_from_memory(lazy, tmp_path, engine):
    def write(ds, name):
        ds = ds.assign(wet=ds.a > 0, mean=ds.n.max(), c=ds.a)
        encoding = {"a": dict(PACKED), "b": {"scale_factor": F32(2)}, "c": {"_FillValue": -1.0}}
        if engine == "zarr":
            ds.to_zarr(tmp_path / name, encoding=encoding | {"n": {"chunks": (5, 2, 2)}})
        else:
            ds.to_netcdf(tmp_path / name, engine=engine, encoding=encoding, unlimited_dims="time")
        return xr.load_dataset(tmp_path / name, engine=engine, decode_cf=False)

    with torchcubed.Report() as report:
        assert_identical(write(lazy, "ours"), write(dataset(), "its"))
    assert report.chunks and report.fallbacks == []
    assert_identical(lazy, dataset())  # xarray scales in place


@pytest.mark.parametrize("engine", ["zarr", "netcdf4"])
def test_times_and_text_are_written_and_read(ours, tmp_path, engine):
    times = dataset().time.values
    ds = xr.Dataset({"when": ("t", times), "lag": ("t", times - times[0])})
    ds["words"] = "t", np.array([f"{n}é" for n in range(23)])
    ds["objects"] = ds.words.astype(object)
    ds["bytes"] = "t", np.array([b"%d" % n for n in range(23)])
    write = xr.Dataset.to_zarr if engine == "zarr" else xr.Dataset.to_netcdf
    with pytest.warns(xr.SerializationWarning, match="holds Python objects"):
        write(ds.chunk(t=9, **ours), tmp_path / "out")
    with xr.open_dataset(tmp_path / "out", engine=engine, decode_timedelta=True, **ours) as opened:
        xr.testing.assert_equal(opened.compute(), ds)


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_netcdf_is_written_under_any_executor(make_spec, tmp_path, executor):
    spec = make_spec(executor_name=executor, executor_options={"max_workers": 1})
    (dataset().chunk(CHUNKS, from_array_kwargs={"spec": spec}) * 2).to_netcdf(tmp_path / "out.nc")
    assert_identical(xr.load_dataset(tmp_path / "out.nc"), dataset() * 2)


def test_writes_can_be_put_off(lazy, tmp_path):
    with Computations() as building:
        first = lazy.to_zarr(tmp_path / "a.zarr", compute=False)
        second = lazy.to_zarr(tmp_path / "b.zarr", compute=False)
        third = lazy.to_netcdf(tmp_path / "c.nc", compute=False)
    assert not building.count
    assert xr.load_dataset(tmp_path / "a.zarr").b.isnull().all()
    first.compute()
    dask.compute(second, third)
    for name in ("a.zarr", "b.zarr", "c.nc"):
        assert_identical(xr.load_dataset(tmp_path / name), dataset())


def test_a_store_is_filled_region_by_region(lazy, tmp_path):
    xr.zeros_like(lazy).to_zarr(tmp_path / "out", compute=False)
    for part in (slice(0, 4), slice(4, 5), slice(5, 20)):
        lazy.isel(time=part).drop_vars(["y", "x"]).to_zarr(tmp_path / "out", region={"time": part})
    lazy.isel(time=slice(20, None)).to_zarr(tmp_path / "out", region="auto")
    assert_identical(xr.load_dataset(tmp_path / "out", engine="zarr"), dataset())


def test_chunks_may_differ_from_those_that_the_encoding_remembers(lazy, ours, tmp_path):
    lazy.to_zarr(tmp_path / "in")
    xr.open_zarr(tmp_path / "in", **ours).chunk(time=4, x=2).to_zarr(tmp_path / "out")
    assert_identical(xr.load_dataset(tmp_path / "out", engine="zarr"), dataset())


def test_a_tree_is_written_and_opened(lazy, ours, tmp_path):
    xr.DataTree.from_dict({"one": lazy, "two": lazy * 2}).to_zarr(tmp_path / "out")
    two = xr.open_datatree(tmp_path / "out", engine="zarr", **ours)["two"].to_dataset()
    assert is_lazy(two)
    assert_identical(two, dataset() * 2)


def test_a_rechunk_moves_packed_values_before_it_unpacks_them(ours, tmp_path):
    values = np.linspace(0, 1, 600).reshape(20, 30)
    values[3, 4] = np.nan
    encoding = {"t": PACKED | {"chunks": (2, 30)}}
    xr.Dataset({"t": (("time", "x"), values)}).to_zarr(tmp_path, encoding=encoding)
    series = xr.open_zarr(tmp_path, **ours).chunk(time=-1, x=4)
    assert series.t.data.chunksize == (20, 4)
    nodes = cubed.plan(series.t.data, optimize_graph=False).dag.nodes.values()
    wide = [n["target"] for n in nodes if getattr(n.get("target"), "dtype", None) == "float64"]
    assert {each.chunks for each in wide} == {(20, 4)}
    assert_identical(series, xr.load_dataset(tmp_path, engine="zarr"))
