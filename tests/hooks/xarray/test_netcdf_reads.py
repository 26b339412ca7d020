"""xarray's netCDF engines and h5py's datasets take the direct path, and give their own values."""

import cubed
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

from torchcubed import lazy
from torchcubed.chunks.netcdf.arrays import FileArray, version_being_read
from torchcubed.hooks.xarray import netcdf_reads
from torchcubed.lazy.groups import streaming

ENGINES = [
    ("netcdf4", "NETCDF4"),
    ("h5netcdf", "NETCDF4"),
    ("netcdf4", "NETCDF3_CLASSIC"),
    ("scipy", "NETCDF3_64BIT"),
]


def write(path, format="NETCDF4", start=0):
    random, dims = np.random.default_rng(start), ("time", "y", "x")
    values = random.random((6, 4, 5), np.float32)
    times = np.datetime64("2000-01-01") + random.integers(0, 99, values.shape)
    variables = {"plain": values, "packed": np.where(values > 0.8, np.nan, values), "when": times}
    dataset = xr.Dataset(
        {name: (dims, each) for name, each in variables.items()},
        {"time": np.arange(start, start + 6)},
    )
    stored = {"zlib": True, "chunksizes": (1, 4, 5)} if format == "NETCDF4" else {}
    packing = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1}
    encoding = {"plain": stored, "packed": stored | packing, "when": stored | {"dtype": "i4"}}
    dataset.to_netcdf(path, format=format, encoding=encoding, unlimited_dims=["time"])
    return path


@pytest.fixture
def no_library(monkeypatch):
    def refuse(*_):
        raise AssertionError("the library was asked")

    for engine in netcdf_reads._ENGINES.values():
        monkeypatch.setattr(engine, "read", refuse)


@pytest.mark.parametrize(("engine", "format"), ENGINES)
def test_many_files(engine, format, lazy_spec, tmp_path, no_library):
    paths = [write(tmp_path / f"{start}.nc", format, start) for start in (0, 6)]
    expected = xr.concat([xr.load_dataset(path, engine=engine) for path in paths], "time")
    with xr.open_mfdataset(paths, engine=engine, from_array_kwargs={"spec": lazy_spec()}) as ds:
        assert ds.plain.chunksizes["time"] == ((1,) * 12 if format == "NETCDF4" else (6, 6))
        xr.testing.assert_identical(ds.compute(), expected)


@pytest.mark.parametrize(("engine", "format"), ENGINES)
@pytest.mark.parametrize("key", [{"y": 1, "x": slice(1, 4)}, {"time": [4, 0], "x": slice(0, 5, 2)}])
def test_a_selection_that_is_chunked_later(engine, format, key, lazy_spec, tmp_path):
    with xr.open_dataset(write(tmp_path / "a.nc", format), engine=engine) as ds:
        found = ds.isel(key).chunk(x=2, from_array_kwargs={"spec": lazy_spec()}).compute()
        xr.testing.assert_identical(found, ds.isel(key).load())


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_a_variable_that_is_shorter_than_its_dimension(engine, lazy_spec, tmp_path):
    with netCDF4.Dataset(path := write(tmp_path / "a.nc"), "a") as file:
        file.createVariable("short", "f4", ("time", "x"), fill_value=-1, zlib=True)[:3] = 2
    opening = {"chunks": {"time": 2}, "from_array_kwargs": {"spec": lazy_spec()}}
    with xr.open_dataset(path, engine=engine, **opening) as ds:
        np.testing.assert_array_equal(ds.short.values, [[2] * 5] * 3 + [[np.nan] * 5] * 3)


def test_stored_chunks_are_not_decoded_for_each_piece(lazy_spec, tmp_path, monkeypatch):
    values, reads, read = np.arange(240.0).reshape(40, 6), [], FileArray.read_directly
    monkeypatch.setattr(FileArray, "read_directly", lambda *a: reads.append(a) or read(*a))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=values, chunks=(40, 2), compression="gzip")
    with h5py.File(tmp_path / "a.h5") as file:
        x = cubed.from_array(file["v"], (1, 6), spec=lazy_spec())
        assert x.chunksize == (1, 6)
        np.testing.assert_array_equal(x.compute(), values)
    assert len(reads) <= 6


def test_tiny_chunks_are_joined_for_us_and_not_for_users(lazy_spec, tmp_path, monkeypatch):
    times = xr.date_range("2000", "2001-12-31")
    whole = xr.DataArray(np.random.default_rng(0).random((731, 3)), {"time": times}, ("time", "x"))
    for year, part in whole.groupby("time.year"):
        encoding = {"v": {"zlib": True, "chunksizes": (1, 3)}}
        part.rename("v").to_netcdf(tmp_path / f"{year}.nc", encoding=encoding)
    added, add = [], streaming._Adder.add
    monkeypatch.setattr(streaming._Adder, "add", lambda *a, **k: added.append(1) or add(*a, **k))
    with xr.open_mfdataset(f"{tmp_path}/*.nc", from_array_kwargs={"spec": lazy_spec()}) as ds:
        monthly = ds.v.resample(time="MS").mean().compute()
        xr.testing.assert_allclose(ds.v.std("time").compute(), whole.std("time"))
        lengths = lazy.map_blocks(lambda block: 0 * block + len(block), ds.v.data, dtype=float)
        assert float(lengths[360:370].max()) == 1
    xr.testing.assert_allclose(monthly, whole.resample(time="MS").mean())
    assert 0 < len(added) < 100


OVER_MAPS = {
    "deviation": lambda v: v.std("time"),
    "climatology": lambda v: (v + 1).groupby("time.month").max(),
    "box": lambda v: v.isel(y=[0, 2], x=slice(1, 3)).mean(("y", "x")),
    "every other day": lambda v: v[::2].sum("time"),
}


@pytest.mark.parametrize("packing", [{}, {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1}])
@pytest.mark.parametrize("name", OVER_MAPS)
def test_neighbouring_maps_are_read_together(name, packing, lazy_spec, tmp_path, monkeypatch):
    times, values = (
        xr.date_range("2000", "2001-12-31"),
        np.random.default_rng(0).random((731, 3, 4)),
    )
    for year, part in xr.DataArray(values, {"time": times}, ("time", "y", "x")).groupby(
        "time.year"
    ):
        encoding = {"v": {"zlib": True, "chunksizes": (1, 3, 4)} | packing}
        part.rename("v").to_netcdf(tmp_path / f"{year}.nc", encoding=encoding)
    whole = xr.concat(map(xr.load_dataarray, sorted(tmp_path.glob("*.nc"))), "time")
    reads, read = [], FileArray.read_directly
    monkeypatch.setattr(FileArray, "read_directly", lambda *a: reads.append(a) or read(*a))
    spec = lazy_spec(executor_options={"max_workers": 2})
    with xr.open_mfdataset(f"{tmp_path}/*.nc", from_array_kwargs={"spec": spec}) as ds:
        xr.testing.assert_allclose(OVER_MAPS[name](ds.v).compute(), OVER_MAPS[name](whole))
    assert len(reads) <= (366 if name == "every other day" else 60)


def test_few_of_many_files_stay_open(lazy_spec, tmp_path):
    paths = [write(tmp_path / f"{start}.nc", start=start) for start in range(0, 72, 6)]
    expected = xr.concat(map(xr.load_dataset, paths), "time").isel(x=slice(2))
    opening = {"preprocess": lambda ds: ds.isel(x=slice(2))}
    with xr.open_mfdataset(paths, from_array_kwargs={"spec": lazy_spec()}, **opening) as ds:
        assert sum(version_being_read(str(path)) is not None for path in paths) == 8
        paths[-1].touch()  # so that its library has to open it again
        xr.testing.assert_identical(ds.compute(), expected)
    assert not any(version_being_read(str(path)) for path in paths)


def test_written_chunks_are_the_files_own(lazy_spec, tmp_path):
    values = np.arange(600.0).reshape(20, 30)
    ds = xr.Dataset({"v": (("y", "x"), cubed.from_array(values, (1, 30), spec=lazy_spec()))})
    ds.to_netcdf(tmp_path / "a.nc", encoding={"v": {"zlib": True, "chunksizes": (8, 7)}})
    np.testing.assert_array_equal(xr.load_dataset(tmp_path / "a.nc").v, values)


@pytest.mark.slow
def test_other_processes(make_spec, tmp_path):
    spec = make_spec(executor_name="processes", executor_options={"max_workers": 1})
    expected = xr.load_dataset(path := write(tmp_path / "a.nc"))
    with (
        xr.open_dataset(path, from_array_kwargs={"spec": spec}) as ds,
        h5py.File(path) as hdf5,
        netCDF4.Dataset(path) as netcdf,
    ):
        sources = [cubed.from_array(v, spec=spec) for v in (hdf5["plain"], netcdf["packed"])]
        found = cubed.compute(ds.plain.data + sources[0], sources[1] + 0)
    np.testing.assert_array_equal(found[0], 2 * expected.plain)
    np.testing.assert_allclose(np.ma.filled(found[1], np.nan), expected.packed)
