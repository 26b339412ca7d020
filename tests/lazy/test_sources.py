"""Arrays in memory keep their values, and masked or packed ones have the right ones."""

import pickle
import threading
import time
import tracemalloc

import cubed
import h5py
import netCDF4
import numpy as np
import pytest
import torch
import zarr

from torchcubed import lazy
from torchcubed.chunks.netcdf.arrays import FileArray
from torchcubed.chunks.netcdf.unpacking import UnpackedVariable
from torchcubed.chunks.values import held_bytes
from torchcubed.compat.writes import inputs_of_arrays
from torchcubed.lazy.source_copies import CopyOnDisk, kept

VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[::-1, None],
    lambda a: a[3:, ::-2],
    lambda a: np.broadcast_to(a[:, None], (200, 2, 150)),
]


@pytest.mark.parametrize("length", [4, 200_000])
def test_a_buffer_may_be_refilled(length, lazy_spec):
    spec, buffer, arrays = lazy_spec(), np.zeros(length), []
    one = cubed.ones((), spec=spec)
    for step in range(2):
        buffer[-1] = step
        arrays += [cubed.from_array(each, spec=spec) for each in (buffer, torch.as_tensor(buffer))]
        arrays += [one * buffer, (one * buffer[:, None])[:, 0]]
    buffer[:] = 9
    assert np.stack([x[-1] for x in arrays]).tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize("allowed_mem", ["10MB", "50kB"])
@pytest.mark.parametrize("first", VIEWS)
def test_copies_of_views_have_their_values(first, allowed_mem, lazy_spec):
    spec, values = lazy_spec(allowed_mem=allowed_mem), np.arange(30000.0).reshape(200, 150)
    copies = [kept(view(values), spec) for view in (first, *VIEWS)]
    assert isinstance(copies[0], CopyOnDisk) == (allowed_mem == "50kB")
    expected, values[:] = values.copy(), -1
    for view, copy in zip((first, *VIEWS), copies, strict=True):
        np.testing.assert_array_equal(copy[...], view(expected), strict=True)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(copy)), view(expected))


def test_an_unchanged_array_is_copied_once(lazy_spec):
    spec, values = lazy_spec(), np.full((200, 150), np.nan)
    whole = kept(values, spec)
    assert not np.shares_memory(whole, values)
    assert all(kept(view(values), spec).base is whole.base for view in VIEWS)


def test_a_copy_that_exceeds_the_bound_is_not_in_memory(lazy_spec):
    spec, values = lazy_spec(allowed_mem="8MB"), np.ones((20, 100_000))
    x = cubed.ones(values.shape, chunks=(1, 100_000), spec=spec)
    tracemalloc.start()
    y = (x + values) * values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    values[:] = 0
    assert peak < spec.allowed_mem
    assert float(y.sum()) == 2 * values.size


def test_a_memmap_stays_on_disk(lazy_spec, tmp_path):
    part = np.memmap(tmp_path / "values", float, "w+", shape=100_000)[5:]
    assert all(kept(each, lazy_spec()) is each for each in (part, np.asarray(part)))


WITH_ARRAYS = """
np.digitize(x, f); np.interp(x, f, f); np.interp(f, f, x); np.isin(x, f); np.convolve(x, f)
np.histogram(x, f)[0]; np.histogram(x, 2, (0, 4), weights=f)[0]; np.searchsorted(f, x)
np.searchsorted(x, f); np.polyfit(f, x, 1); np.gradient(x, f); np.average(x, weights=f); x[i]
np.take(x, i); np.take_along_axis(x, i, 0); np.repeat(x, i); x[b]; np.where(b, x, f); x.clip(f)
np.pad(x, 1, constant_values=f[:2]); np.concatenate([x, f]); x @ f; np.einsum("i,i", x, f)
np.quantile(x, f[:1]); np.insert(x, i, f); np.diff(x, prepend=f); np.sum(x, where=b); np.kron(x, f)
np.cov(x, aweights=f); np.select([b], [x], f); np.choose(i % 2, [x, f]); np.full_like(x, f)
np.trapezoid(x, f); np.bincount(x.astype(int), f); np.outer(x, f); np.linalg.solve(np.diag(x), f)
np.pad(x, 1, "linear_ramp", end_values=f[:2]); np.isclose(x, 2, atol=f); x + f[0, ...]
"""


def test_every_kind_of_argument_is_taken_as_it_was(lazy_spec):
    values, lines = np.array([1.0, 3, 2, 4]), WITH_ARRAYS.strip().replace("\n", "; ").split("; ")
    given = {"f": np.array([0.5, 2, 2.5, 4]), "i": np.array([2, 0, 1, 1]), "b": values > 2}
    wanted, got = (
        [eval(line, {"np": np, "x": x, **given}) for line in lines]
        for x in (values, cubed.asarray(values, chunks=3, spec=lazy_spec()))
    )
    for each in given.values():
        each[:] = 0
    assert [
        n for n, a, b in zip(lines, got, wanted, strict=True) if not np.allclose(np.asarray(a), b)
    ] == []


RAIN = np.ma.masked_equal([[2, -9, 4], [6, -9, -9], [1, -9, 0]], -9)
ON_MASKED = [
    lambda a: a,
    lambda a: a.mean(),
    lambda a: np.sum(a, axis=0),
    lambda a: (a * 2 + 1).std(axis=1),
    lambda a: a.T[2].max(),
    lambda a: a.argmin(),
    lambda a: a.cumsum(axis=1),
    lambda a: a.count(0),
    lambda a: (a > 1).mean(),
    lambda a: (~(a > 1)).sum(),
    lambda a: ((a != 0) & (a < 5)).T[2:].astype(float),
    lambda a: (a != 2)[0],
    lambda a: (a >= 0).all(),
    lambda a: a[a > 1].sum(),
    lambda a: a**0,
    lambda a: a.filled(7),
    lambda a: a[1:].reshape(-1)[1:3].prod(),
]


def _check(got, wanted):
    np.testing.assert_array_equal(np.ma.getmaskarray(got), np.ma.getmaskarray(wanted))
    np.testing.assert_allclose(np.ma.filled(got, 0), np.ma.filled(wanted, 0), rtol=1e-6)


@pytest.mark.parametrize("make", [cubed.from_array, cubed.asarray])
def test_masked_values_are_left_out(make, lazy_spec):
    x = make(RAIN, chunks=2, spec=lazy_spec())
    results = cubed.compute(*(call(x) for call in ON_MASKED))
    for call, result in zip(ON_MASKED, results, strict=True):
        _check(result, call(RAIN))
    with pytest.raises(TypeError, match="filled"):
        x.astype(int)


def test_masked_operands(lazy_spec):
    x = cubed.ones((3, 3), chunks=2, spec=lazy_spec())
    _check(x * RAIN, RAIN)
    _check(lazy.multiply(x, RAIN).compute(), RAIN)
    assert float(lazy.concat([x, RAIN]).min()) == 0
    with pytest.raises(TypeError, match="filled"):
        x.astype(int)[...] = RAIN
    counted = lazy.map_blocks(lambda a, rain: a * rain.count(), x, dtype=float, rain=RAIN)
    assert float(counted.max()) == 5
    row = x[1]
    x[...] = RAIN
    assert float(row.mean()) == 6


def test_netcdf_variables(lazy_spec, tmp_path):
    with netCDF4.Dataset(tmp_path / "rain.nc", "w") as file:
        dims = [file.createDimension(name, 3).name for name in "yx"]
        file.createVariable("floats", "f4", dims)[:] = RAIN
        file.createVariable("integers", "i2", dims, fill_value=-1)[:] = RAIN
        file.createVariable("whole", "i2", dims)[:] = RAIN.data
        file.createVariable("undeclared", "i2", dims)[:] = RAIN
        packed = file.createVariable("packed", "i2", dims, fill_value=-1)
        packed.scale_factor = 0.25
        packed[:] = RAIN / 4
    with netCDF4.Dataset(tmp_path / "rain.nc") as file:
        arrays = {n: cubed.from_array(v, 2, spec=lazy_spec()) for n, v in file.variables.items()}
        with pytest.raises(ValueError, match="set_auto_mask"):
            arrays.pop("undeclared").compute()
        assert arrays["whole"].dtype == np.int16
        for name, x in arrays.items():
            _check(x.mean(axis=0).compute(), file[name][:].mean(axis=0))


@pytest.fixture(params=["zarr", "h5py", "netCDF4"])
def on_disk(request, tmp_path):
    values = np.arange(24.0).reshape(4, 6)
    if request.param == "zarr":
        yield zarr.create_array(tmp_path / "a", data=values, chunks=(2, 3))
        return
    with netCDF4.Dataset(tmp_path / "a", "w") as file:
        dims = file.createDimension("y", 4), file.createDimension("x", 6)
        file.createVariable("v", "f8", dims, chunksizes=(2, 3))[:] = values
    with (h5py.File if request.param == "h5py" else netCDF4.Dataset)(tmp_path / "a") as file:
        if request.param == "netCDF4":
            file.set_auto_mask(False)
        yield file["v"]


def _assigned(x, z):
    x = x * 1
    x[...] = z
    x += z
    return x


BARE = [
    lambda x, z: x + z,
    lambda x, z: z * x,
    lambda x, z: np.where(x > 3, z, x),
    lambda x, z: np.concatenate([x, z]),
    lambda x, z: np.average(x, weights=z, axis=0),
    lambda x, z: x.T @ z,
    lambda x, z: np.einsum("ij,ij->i", x, z),
    _assigned,
]


def test_an_operand_on_disk_stays_there(on_disk, lazy_spec):
    values = np.arange(24.0).reshape(4, 6)
    x = cubed.from_array(values[::-1], (2, 6), spec=lazy_spec())
    for call in BARE:
        result = call(x, on_disk)
        sources = inputs_of_arrays([result])
        assert any(
            each is on_disk or isinstance(each, FileArray | UnpackedVariable) for each in sources
        )
        np.testing.assert_allclose(result.compute(), call(values[::-1], values))


def test_text_counts_with_its_letters():
    for dtype in (object, np.dtypes.StringDType()):
        assert held_bytes(np.array([str(n) * 1000 for n in range(10)], dtype)[:1]) > 10_000


class OneReaderAtATime:
    shape, dtype, is_busy = (8,), np.dtype("int64"), False

    def __getitem__(self, key):
        was_busy, self.is_busy = self.is_busy, True
        time.sleep(0.005)
        self.is_busy = False
        return np.arange(8)[key] * (not was_busy)


@pytest.mark.parametrize("lock", [True, threading.Lock()])
def test_a_lock_admits_one_reader(lock, lazy_spec):
    x = lazy.from_array(OneReaderAtATime(), 1, lock=lock, spec=lazy_spec())
    x = pickle.loads(pickle.dumps(x)) if lock is True else x
    assert x.compute(scheduler="threads", num_workers=4).tolist() == list(range(8))


def test_dasks_arguments_of_from_array(lazy_spec):
    how = {"spec": lazy_spec(), "name": "same", "fancy": False, "meta": np.ndarray, "lock": True}
    a = cubed.from_array([[1, 2, 3]], chunks=((1,), (1, 2)), inline_array=True, **how)
    b = lazy.from_array(np.arange(3), 2, getitem=lambda x, key: 10 * x[key], **how)
    assert (a.chunks, (a + b).tolist()) == (((1,), (1, 2)), [[1, 12, 23]])
    assert lazy.from_array(2.5, **how).tolist() == 2.5
    assert lazy.from_array(np.array(["a", "bc"], object), **how).tolist() == ["a", "bc"]
    for wrong, remedy in (("x.zarr", "from_zarr"), ([a, a], "stack")):
        with pytest.raises(TypeError, match=remedy):
            lazy.from_array(wrong, **how)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_group_is_refused_with_its_arrays(zarr_format, lazy_spec, tmp_path):
    path, spec = tmp_path / "image.zarr", lazy_spec()
    group = zarr.open_group(path, zarr_format=zarr_format)
    for name in ("0", "labels/cells"):
        group.create_array(name, data=np.arange(4))
    for store in (path, group):
        with pytest.raises(ValueError, match=r"'0' of shape \(4,\), 'labels/cells'"):
            cubed.from_zarr(store, spec=spec)
        x = lazy.from_zarr(store, component="labels/cells", chunks=3, spec=spec)
        assert (x.chunks, x.tolist()) == (((3, 1),), [0, 1, 2, 3])


def test_masked_integers_are_never_rounded(lazy_spec):
    ids = np.ma.masked_array([2**53 + 1, 2**53, 1], [False, False, True])
    with pytest.raises(ValueError, match="filled"):
        cubed.from_array(ids, spec=lazy_spec())
    ids[0] = np.ma.masked
    assert int(cubed.from_array(ids, spec=lazy_spec()).max()) == 2**53
