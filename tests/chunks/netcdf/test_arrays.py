"""The direct path gives the library's values, and leaves to it whatever is unexpected."""

import os
import pickle
import re
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest

from tests.chunks.netcdf.files import (
    DEFLATED,
    H5PY,
    NETCDF,
    REGIONS,
    SHAPE,
    WHOLE,
    sample,
    write_hdf5,
    write_netcdf,
)
from torchcubed.chunks.netcdf import chunked, strided
from torchcubed.chunks.netcdf.arrays import FileArray
from torchcubed.chunks.netcdf.libraries import H5pyDataset, NetCDF4Variable
from torchcubed.chunks.netcdf.unpacking import UnpackedVariable


@pytest.fixture
def path(tmp_path):
    return tmp_path / "values.nc"


def assert_direct(array, expected):
    for region in REGIONS:
        found = array.read_directly(region)
        assert found is not None and found.dtype.isnative
        np.testing.assert_array_equal(found, expected[region])


@pytest.mark.parametrize("libver", [None, "latest"])
@pytest.mark.parametrize("layout", H5PY)
def test_hdf5(layout, libver, path):
    for dtype in ("f4", ">f8", "u1", ">i2", "f2", "c8"):
        with h5py.File(write_hdf5(path, H5PY[layout], dtype, libver)) as file:
            assert_direct(FileArray(H5pyDataset(file["v"])), sample(dtype))


@pytest.mark.parametrize("layout", H5PY)
def test_arrays_that_are_read_in_several_pieces(layout, path, monkeypatch):
    for module in (chunked, strided):
        monkeypatch.setattr(module, "PIECE", 600)
        monkeypatch.setattr(module, "GAP", 100)
    monkeypatch.setattr(chunked, "_LARGEST_HELD", 0)
    with h5py.File(write_hdf5(path, H5PY[layout], ">f4")) as file:
        assert_direct(FileArray(H5pyDataset(file["v"])), sample("f4"))


@pytest.mark.parametrize("unlimited", [False, True])
@pytest.mark.parametrize("layout", NETCDF)
def test_netcdf(layout, unlimited, path):
    for dtype, names in [("f8", ["before", "v"]), ("f4", ["v", "after"]), ("i1", ["v"])]:
        with netCDF4.Dataset(write_netcdf(path, *NETCDF[layout], dtype, unlimited, names)) as file:
            assert_direct(FileArray(NetCDF4Variable(file["v"])), sample(dtype))


@pytest.mark.parametrize("count", [1, 2])
def test_records_are_padded_unless_there_is_one_variable(count, path):
    values = sample("i2", (5, 3))
    with netCDF4.Dataset(path, "w", format="NETCDF3_CLASSIC") as file:
        dims = file.createDimension("t"), file.createDimension("x", 3)
        for name in "vw"[:count]:
            file.createVariable(name, "i2", dims)[:] = values
    with netCDF4.Dataset(path) as file:
        found = FileArray(NetCDF4Variable(file["v"])).read_directly(np.s_[0:5, 0:3])
    np.testing.assert_array_equal(found, values)


def test_a_variable_of_a_group_with_the_name_of_a_dimension(path):
    with netCDF4.Dataset(path, "w") as file:
        group = file.createGroup("g")
        dims = [group.createDimension(*each) for each in zip("tyx", SHAPE, strict=True)]
        group.createVariable("y", "f4", dims, zlib=True)[:] = sample("f4")
    with netCDF4.Dataset(path) as file:
        array = FileArray(NetCDF4Variable(file["g/y"]))
        assert_direct(array, sample("f4"))
        for _ in range(2):
            np.testing.assert_array_equal(array.library.read(WHOLE), sample("f4"))


def test_a_part_of_a_huge_chunk_is_read_in_little_memory(path):
    values = np.arange(1 << 22, dtype="f4").reshape(16, 512, 512)
    with h5py.File(path, "w") as file:
        file.create_dataset("v", data=values, chunks=values.shape, compression=1, shuffle=True)
    with h5py.File(path) as file:
        array, region = FileArray(H5pyDataset(file["v"])), np.s_[0:16, 7:9, 100:512]
        tracemalloc.start()
        found = array.read_directly(region)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    np.testing.assert_array_equal(found, values[region])
    assert peak < values.nbytes / 4


def _twelve_bits(file):
    kind = h5py.h5t.STD_I16LE.copy()
    kind.set_precision(12)
    kind.set_offset(3)
    h5py.h5d.create(file.id, b"v", kind, h5py.h5s.create_simple(SHAPE))
    file["v"][...] = sample("i2")


def _half_written(file):
    file.create_dataset("v", SHAPE, "f4", fillvalue=7, **DEFLATED)[:4] = 1


def _skipped_filter(file):
    dataset = file.create_dataset("v", data=sample("f4"), shuffle=True, **DEFLATED)
    plain = np.arange(60, dtype="f4").tobytes()
    dataset.id.write_direct_chunk((0, 0, 0), zlib.compress(plain), filter_mask=1)


def _virtual(file):
    layout = h5py.VirtualLayout(SHAPE, "f4")
    layout[...] = h5py.VirtualSource(file.create_dataset("w", data=sample("f4")))
    file.create_virtual_dataset("v", layout)


UNUSUAL = {
    "lzf": lambda file: file.create_dataset("v", data=sample("f4"), compression="lzf"),
    "scaled": lambda file: file.create_dataset("v", data=sample("f4"), scaleoffset=1),
    "unwritten": lambda file: file.create_dataset("v", SHAPE, "f4", fillvalue=7),
    "text": lambda file: file.create_dataset("v", data=sample("S5")),
    "growing-within": lambda file: file.create_dataset(
        "v", data=sample("f4"), chunks=(4, 4, 7), maxshape=(11, None, 7)
    ),
    "half-written": _half_written,
    "twelve-bits": _twelve_bits,
    "skipped-filter": _skipped_filter,
    "virtual": _virtual,
}


@pytest.mark.parametrize("case", UNUSUAL)
def test_the_library_reads_what_is_unusual(case, path):
    with h5py.File(path, "w", libver="latest") as file:
        UNUSUAL[case](file)
    with h5py.File(path) as file:
        array, expected = FileArray(H5pyDataset(file["v"])), file["v"][...]
        assert array.read_directly(WHOLE) is None
    for each in (array, pickle.loads(pickle.dumps(array))):
        np.testing.assert_array_equal(each[WHOLE], expected, strict=True)


def test_a_user_block_and_a_link_to_another_file(path, tmp_path):
    write_hdf5(tmp_path / "other.h5", DEFLATED)
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("v", data=-sample("f4"), **DEFLATED)
        file["link"] = h5py.ExternalLink("other.h5", "v")
    with h5py.File(path) as file:
        for name in ("v", "link"):
            np.testing.assert_array_equal(FileArray(H5pyDataset(file[name]))[WHOLE], file[name])


def test_a_file_that_is_open_for_writing(path):
    with h5py.File(write_hdf5(path, DEFLATED), "r+") as file:
        array = FileArray(H5pyDataset(dataset := file["v"]))
        dataset[0] = -1  # it stays in HDF5's cache
        np.testing.assert_array_equal(array[WHOLE], dataset)
        with pytest.raises(TypeError, match="open for writing"):
            pickle.dumps(array)


def test_a_file_that_changes(path):
    with h5py.File(write_hdf5(path, DEFLATED)) as file:
        array = FileArray(H5pyDataset(file["v"]))
    assert_direct(array, sample("f4"))
    with h5py.File(path, "r+") as file:
        (dataset := file["v"])[...] = 1
        assert (array[WHOLE] == dataset[0, 0, 0]).all()
    assert (array[WHOLE] == 1).all()


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_file_that_is_replaced_while_it_is_open(when, path, tmp_path):
    other = write_hdf5(tmp_path / "other.h5", DEFLATED)
    with h5py.File(other, "r+") as file:
        file["v"][...] = 1
    with h5py.File(write_hdf5(path, DEFLATED)) as file:
        early = FileArray(H5pyDataset(file["v"]))
        other.replace(path)
        with h5py.File(path):
            array = early if when == "after" else FileArray(H5pyDataset(file["v"]))
            np.testing.assert_array_equal(array[WHOLE], sample("f4"))


@pytest.mark.parametrize("layout", ["deflated", "only-checksummed"])
def test_a_damaged_chunk_is_an_error_that_names_the_file(layout, path):
    with h5py.File(write_hdf5(path, H5PY[layout])) as file:
        chunk = file["v"].id.get_chunk_info(1)
    with path.open("r+b") as raw:
        raw.seek(chunk.byte_offset + 20)
        raw.write(b"damage")
    with h5py.File(path) as file, pytest.raises(OSError, match=re.escape(str(path))):
        FileArray(H5pyDataset(file["v"]))[WHOLE]


def test_a_chunk_that_inflates_to_too_little(path):
    with h5py.File(write_hdf5(path, DEFLATED), "r+") as file:
        file["v"].id.write_direct_chunk((0, 0, 0), zlib.compress(bytes(100)))
    with h5py.File(path) as file, pytest.raises(ValueError, match=r"values\.nc is damaged"):
        FileArray(H5pyDataset(file["v"]))[WHOLE]


def test_a_truncated_classic_file_is_not_read_as_zeros(path):
    os.truncate(write_netcdf(path, *NETCDF["classic"]), 3000)
    with netCDF4.Dataset(path) as file, pytest.raises(ValueError, match=r"values\.nc is damaged"):
        FileArray(NetCDF4Variable(file["v"]))[WHOLE]


F4, I2 = np.float32, np.int16
ATTRIBUTES = [
    ({}, True),
    ({"_FillValue": I2(3), "missing_value": I2(4)}, True),
    ({"scale_factor": F4(0.1), "add_offset": 7.0, "valid_range": I2([10, 90])}, True),
    ({"scale_factor": F4(0.1), "valid_min": I2(10)}, True),
    ({"add_offset": F4(0.1), "valid_max": I2(10), "valid_range": I2([5, 90])}, True),
    ({"scale_factor": 1.0, "add_offset": F4(0.5)}, True),
    ({"scale_factor": F4(1), "add_offset": 0.0}, False),
    ({"missing_value": I2([3, 4])}, False),
    ({"missing_value": 3.0, "_Unsigned": "true"}, False),
]


@pytest.mark.parametrize(("attributes", "is_direct"), ATTRIBUTES)
def test_masking_and_unpacking_are_netcdf4s(attributes, is_direct, path, monkeypatch):
    values = sample("i2")
    values[0, 0, 0] = netCDF4.default_fillvals["i2"] if attributes else 0
    with netCDF4.Dataset(path, "w") as file:
        dims = [file.createDimension(*each) for each in zip("tyx", SHAPE, strict=True)]
        variable = file.createVariable("v", "i2", dims, fill_value=attributes.get("_FillValue"))
        variable[:] = values
        variable.setncatts({k: v for k, v in attributes.items() if k != "_FillValue"})
    with netCDF4.Dataset(path) as file:
        array, expected = UnpackedVariable(file["v"]), file["v"][:]
    if is_direct:
        monkeypatch.delattr(NetCDF4Variable, "read")
    expected = expected.astype(array.dtype).filled(np.nan if attributes else 0)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(array))[WHOLE], expected, strict=True)


def test_a_variable_of_several_files(tmp_path):
    paths = [write_netcdf(tmp_path / name, "NETCDF4_CLASSIC", {"zlib": True}) for name in "ab"]
    with netCDF4.MFDataset(paths) as files:
        found = UnpackedVariable(files["v"])[np.s_[5:20, 0:12, 0:7]]
    np.testing.assert_array_equal(found, np.concatenate([sample("f4")] * 2)[5:20])


def test_fuzz_against_the_libraries(tmp_path):
    rounds = int(os.environ.get("TORCHCUBED_FUZZ_ROUNDS", "40"))
    fuzzer = "tests.chunks.netcdf.fuzz"
    result = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-m", fuzzer, tmp_path, str(rounds)],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=120 + rounds,
    )
    assert result.returncode == 0, result.stdout[-500:] + result.stderr
    assert f"{rounds * (len(H5PY) + len(NETCDF))} damaged files" in result.stdout
