"""The MPS driver, on a simulated device that has the limits of Apple's GPU."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import cubed
import numpy as np
import pytest
import scipy.sparse
import torch
import xarray as xr
from torch import nn

import torchcubed
from tests.devices import accelerator, everyday, simulated
from tests.devices.simulated_mps import Abort
from tests.support import random
from torchcubed.devices import mps as mps_driver
from torchcubed.devices.driver import Driver
from torchcubed.runtime import budget

VALUES = 1000 + random((90, 4, 6))
VALUES[::7, 1] = np.nan


def reported(compute):
    with torchcubed.Report() as report:
        return compute(), report


JOBS = {
    "mean": lambda da: da.mean("time"),
    "std": lambda da: da.std("time"),
    "groupby": lambda da: da.groupby("time.month").mean(),
    "anomaly": lambda da: da.groupby("time.month") - da.groupby("time.month").mean(),
    "resample": lambda da: da.resample(time="10D").max(),
    "rolling": lambda da: da.rolling(time=30, min_periods=2).std(),
    "cumsum": lambda da: da.cumsum("time"),
    "fill": lambda da: da.ffill("time").bfill("time"),
    "quantile": lambda da: da.quantile(0.9, "time"),
    "trend": lambda da: da.assign_coords(time=range(90)).polyfit("time", 1).polyfit_coefficients,
}


@pytest.mark.parametrize("name", JOBS)
def test_everyday_jobs_give_numpys_answers(mps, make_spec, name):
    da = xr.DataArray(VALUES, {"time": xr.date_range("2001", periods=90)}, ("time", "y", "x"))
    lazy = da.chunk(time=20, from_array_kwargs={"spec": make_spec(device="sim")})
    with xr.set_options(use_numbagg=False, use_bottleneck=True):
        found, expected = JOBS[name](lazy).compute(), JOBS[name](da.astype("float64"))
    xr.testing.assert_allclose(found, expected, rtol=1e-6, atol=2e-4 if name == "anomaly" else 1e-6)


@pytest.mark.parametrize("name", everyday.JOBS)
def test_a_job_of_each_kind(mps, make_spec, tmp_path, name):
    check = accelerator.test_an_everyday_job_is_right_and_stays_on_the_device
    check("sim", make_spec, tmp_path, name)


def test_single_precision_stays_there_and_double_is_reported(mps, make_spec):
    x = cubed.from_array(VALUES, (20, 4, 6), spec=make_spec(device="sim"))
    _, report = reported(np.sqrt(x * 2).max(0).compute)
    assert not report.fallbacks and {each.device for each in report.chunks} == {"sim:0"}
    found, report = reported((x.astype("float64") / 3).compute)
    np.testing.assert_array_equal(found, VALUES.astype("float64") / 3)
    assert "lack float64, so it ran on the CPU" in report.fallbacks[0].reason


BIG = np.array([3e38, 0, np.nan, 1, 1, 0], "float32")
# Left to itself, the device would give a wrong value for each of these, or raise, or abort.
PITFALLS = {
    "max": lambda x: np.max(x),
    "argmin": lambda x: np.argmin(x),
    "argsort": lambda x: np.argsort(x, stable=True),
    "hypot": lambda x: np.hypot(x, np.float32(1)),
    "nextafter": lambda x: np.nextafter(x, np.float32(1)),
    "five axes": lambda x: np.cumsum(np.reshape(x, (3, 1, 1, 1, 2)), 0),
    "complex": lambda x: np.cumsum(x[3:].astype("complex64")),
}


@pytest.mark.parametrize("name", PITFALLS)
def test_what_the_device_would_get_wrong(mps, monkeypatch, name):
    x, expected = torchcubed.asarray(BIG, device="sim"), PITFALLS[name](BIG)
    np.testing.assert_array_equal(PITFALLS[name](x), expected)
    monkeypatch.setattr(mps_driver.MpsDriver, "call", Driver.call)
    with pytest.raises((AssertionError, RuntimeError, Abort)):
        np.testing.assert_array_equal(PITFALLS[name](x), expected)


def test_wide_totals_by_group_and_sparse_products(mps, make_spec):
    spec, labels = make_spec(device="sim"), np.arange(12) % 3
    x, lazy_labels = (cubed.from_array(each, 6, spec=spec) for each in (labels << 40, labels))
    totals = np.bincount(lazy_labels, minlength=3), np.histogram(lazy_labels, 3, (0, 3), weights=x)
    np.testing.assert_array_equal(totals[0], [4, 4, 4])
    np.testing.assert_array_equal(totals[1][0], np.arange(3) << 42)
    matrix = scipy.sparse.random(6, 5, 0.4, dtype="float32", random_state=0)
    product = cubed.from_array(VALUES[:, 0], (20, 6), spec=spec) @ matrix
    found, report = reported(product.compute)
    np.testing.assert_allclose(found, VALUES[:, 0] @ matrix, rtol=1e-6)
    assert [each.function for each in report.fallbacks] == ["sparse.mm"]


MODELS = {
    "fits": (lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2)), False),
    "a shape that it lacks": (lambda: nn.AdaptiveAvgPool2d(4), True),
    "an operation that it lacks": (lambda: lambda x: x.mode(1).values, True),
    "double precision inside": (lambda: lambda x: x.double().exp().float(), True),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("how", ["map_batches", "tensor_function"])
def test_a_model_runs_there_or_is_reported(mps, make_spec, name, how):
    model, falls_back = MODELS[name][0](), MODELS[name][1]
    images = random((8, 2, 6, 6))
    expected = model(torch.from_numpy(images)).detach().numpy()
    x = cubed.from_array(images, (4, 2, 6, 6), spec=make_spec(device="sim"))
    if how == "map_batches":
        y = torchcubed.map_batches(model, x)
    else:
        shape = {"chunks": (4, *expected.shape[1:]), "drop_axis": list(range(expected.ndim, 4))}
        y = cubed.map_blocks(torchcubed.tensor_function(model), x, dtype="float32", **shape)
    found, report = reported(y.compute)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    assert bool(report.fallbacks) == falls_back


def test_a_lazy_layer_with_a_shape_that_it_lacks(mps, sim, make_spec):
    error = RuntimeError("Output channels > 65536 not supported at the MPS device")
    sim.fail(simulated.aten.convolution, lambda: error, times=1)
    layer, images = nn.Conv2d(2, 3, 3).requires_grad_(False), random((4, 2, 6, 6))
    x = cubed.from_array(images, (2, 2, 6, 6), spec=make_spec(device="sim"))
    found, report = reported(layer(x).compute)
    np.testing.assert_allclose(found, layer(torch.from_numpy(images)), atol=1e-6)
    assert report.fallbacks


def test_running_out_of_memory_is_tried_again_there(mps, sim, make_spec):
    error = RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")
    failures = sim.fail(simulated.aten.sqrt, lambda: error, times=1)
    x = cubed.from_array(VALUES, (45, 4, 6), spec=make_spec(device="sim"))
    found, report = reported(lambda: np.sqrt(x).compute(retries=0))
    np.testing.assert_allclose(found, np.sqrt(VALUES), rtol=1e-6)
    assert failures and not report.fallbacks


def test_one_thread_at_a_time_even_from_two_computations(mps, make_spec, monkeypatch):
    mps.seconds_for_each_operation = 0.001
    x = cubed.from_array(VALUES[:, 0], (10, 6), spec=make_spec(device="sim"))
    y = (x - x.max(0)).rechunk((90, 1))

    def twice():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda _: y.compute(max_workers=3), range(2)))

    np.testing.assert_array_equal(twice(), [VALUES[:, 0] - VALUES[:, 0].max(0)] * 2)
    monkeypatch.setattr(mps_driver, "_ONE_THREAD", contextlib.nullcontext())
    with pytest.raises(Abort):
        twice()


def test_the_device_holds_one_task_as_its_memory_is_the_hosts(mps, sim, make_spec, mocker):
    meter, shares = simulated.Meter(), mocker.spy(budget, "share_device")
    sim.allocated = meter.add
    values = random((64, 100, 100))
    x = cubed.from_array(values, (2, 100, 100), spec=make_spec(device="sim"))
    y = cubed.map_blocks(np.sqrt, x, dtype=x.dtype)
    np.testing.assert_allclose(
        (y - y.max(0)).compute(), values**0.5 - values.max(0) ** 0.5, 0, 1e-6
    )
    assert 0 < meter.peak <= shares.call_args.args[0].task_bytes < values.nbytes / 2
    assert mps.emptied


def test_a_machine_without_one_says_why(make_spec):
    if torch.backends.mps.is_built():
        pytest.skip("this torch has MPS")
    with pytest.raises(ValueError, match=r"'mps' is not available .* built without MPS"):
        (cubed.ones(4, spec=make_spec(device="mps")) + 1).compute()
