"""The host reads nothing back from a device to check what it made itself."""

import numpy as np
import pytest
import torch
import xarray as xr

import torchcubed
from tests.devices.simulated import aten
from tests.support import random

VALUES = random((120, 4, 5))
MASK = np.arange(120) % 7 == 0


@pytest.fixture
def waits(sim):
    """The operations whose result the host had to wait for."""
    found, waiting = [], (aten._local_scalar_dense, aten.nonzero, aten.equal)

    def before(operation, device):
        if operation.overloadpacket in waiting:
            found.append(operation)

    sim.before = before
    return found


@pytest.mark.parametrize(
    "key",
    [[3, 1, 3], np.array([5, -1], "int16"), MASK, ([[0], [2], [0]], [1, 3]), torch.tensor([1, 0])],
)
def test_indices_from_the_host(waits, key):
    x, expected = torchcubed.asarray(VALUES, device="sim", copy=True), VALUES.copy()
    np.testing.assert_array_equal(x[key], expected[key])
    x[key] = expected[key] = random(expected[key].shape) + 1
    np.testing.assert_array_equal(x, expected)
    with pytest.raises(IndexError, match="out of bounds"):
        x[[0, 120]]
    assert not waits


def test_indices_from_the_device_are_still_checked(waits):
    x, beyond = torchcubed.asarray(VALUES, device="sim"), np.full((1, 4, 5), 120)
    with pytest.raises(IndexError, match="out of bounds"):
        np.take_along_axis(x, beyond, 0)
    assert not waits
    with pytest.raises(IndexError, match="out of bounds"):
        np.take_along_axis(x, torchcubed.asarray(beyond, device="sim"), 0)
    assert waits


JOBS = {
    "monthly mean": lambda da: da.groupby("time.month").mean(),
    "anomaly": lambda da: da.groupby("time.month") - da.groupby("time.month").mean(),
    "median by group": lambda da: da.groupby("time.dayofweek").median(),
    "scan by group": lambda da: da.groupby("time.dayofweek").cumsum(),
    "fill": lambda da: da.where(da > 0.3).ffill("time"),
    "selection": lambda da: (da + 1).isel(x=[3, 0, 0]) * 2,
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_waits_only_for_its_results(waits, make_spec, name):
    da = xr.DataArray(VALUES, {"time": xr.date_range("2001", periods=120)}, ("time", "y", "x"))
    lazy = da.chunk(time=12, from_array_kwargs={"spec": make_spec(device="sim:0")})
    with xr.set_options(use_numbagg=False, use_bottleneck=True):
        xr.testing.assert_allclose(JOBS[name](lazy).compute(), JOBS[name](da), atol=1e-5)
    assert not waits
