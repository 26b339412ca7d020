"""Each family of operations keeps within `allowed_device_mem`, on data that is larger."""

import cubed
import numpy as np
import pytest

import torchcubed
from benchmarks import field, field_jobs
from benchmarks.field_programs import PROGRAMS
from tests.devices import simulated
from tests.devices.watch import metering, watching
from tests.support import LONG
from torchcubed import lazy
from torchcubed.runtime.schedule import schedule_of

pytestmark = pytest.mark.slow
SHAPE, CHUNKS = (256, 1024), (32, 1024)
LABELS = np.arange(SHAPE[0]) % 5


def grouped(x, name):
    import flox

    return flox.groupby_reduce(x.T, LABELS, func=name)[0]


# The dtype, and the call. Each is allowed the size of its input, or else what its plan needs.
CALLS = {
    "sum of bytes": ("uint8", lambda x: x.sum(0)),
    "mean of bytes": ("uint8", lambda x: x.mean()),
    "unsigned division": ("uint16", lambda x: x // (x % 7 + 1)),
    "remainder": ("float16", lambda x: x % 3),
    "std": ("float32", lambda x: x.std(0)),
    "nanvar": ("float32", lambda x: np.nanvar(x, 1)),
    "argmax": ("int16", lambda x: x.argmax(0)),
    "nanargmin": ("float32", lambda x: np.nanargmin(x, 1)),
    "integer product": ("int32", lambda x: x @ x.T),
    "product of booleans": ("bool", lambda x: x @ x.T),
    "cov": ("float32", lambda x: np.cov(x[:96])),
    "sort": ("float32", lambda x: np.sort(x, 0)),
    "argsort": ("uint16", lambda x: np.argsort(x, 1, stable=True)),
    "median": ("float32", lambda x: np.nanmedian(x, 0)),
    "median of all": ("float32", lambda x: np.median(x, keepdims=True)),
    "histogram": ("float32", lambda x: np.histogram(x, 9, (0, 99))[0]),
    "digitize": ("uint8", lambda x: np.digitize(x, [10, 50])),
    "isin": ("int16", lambda x: np.isin(x, [1, 2, 3])),
    "unique": ("uint8", lambda x: np.unique(x[:64])),
    "cumsum": ("uint8", lambda x: np.cumsum(x, 0)),
    "running maximum": ("float32", lambda x: np.maximum.accumulate(x, 0)),
    "gradient": ("float32", lambda x: np.gradient(x, axis=0)),
    "interp": ("float32", lambda x: np.interp(x, [0, 50, 99], [1, 5, 2])),
    "fft": ("float32", lambda x: np.fft.rfft(x, axis=0)),
    "qr": ("float32", lambda x: abs(np.linalg.qr(x.reshape(-1, 16))[1])),
    "mask": ("uint8", lambda x: x[x > 50]),
    "gather": ("uint8", lambda x: (x + 1)[:, ::-1][[200, 3, 77]] * 2),
    "grouped mean": ("float32", lambda x: grouped(x, "nanmean")),
    "grouped median": ("float32", lambda x: grouped(x, "median")),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_keeps_within_its_bound(sim, make_spec, name):
    dtype, call = CALLS[name]
    data = np.random.default_rng(0).integers(0, 99, SHAPE).astype(dtype)

    def planned(allowed):
        spec = make_spec(device="sim:0", allowed_device_mem=allowed, executor_name="threads")
        y = lazy.asarray(call(cubed.from_array(data, CHUNKS, spec=spec)), spec=spec)
        steps = schedule_of(y.plan()).steps.values()
        return y, max((step.task_bytes for step in steps if not step.only_copies), default=0)

    # Some compute while they are built, when a shape depends on the values.
    allowed, sim.allocated = data.nbytes, (meter := simulated.Meter()).add
    while (needed := planned(allowed)[1]) > allowed:
        allowed = needed
    with watching("sim"), torchcubed.Report() as report:
        found = planned(allowed)[0].compute(max_workers=2)
    np.testing.assert_allclose(np.asarray(found), call(data), 1e-3, 0.02)
    assert 0 < meter.peak <= allowed and not report.fallbacks


@pytest.mark.parametrize("name", PROGRAMS if LONG else ["correlation", "trend"])
def test_a_job_of_the_field_keeps_within_less_than_its_input(sim, tmp_path_factory, name):
    folder = tmp_path_factory.getbasetemp() / "field-on-devices"
    (job := field_jobs.prepare(PROGRAMS[name], "float32", 1 / 64, folder)).reset()
    with watching("sim"), metering() as meter:
        # Each variable has 5.9 MB.
        field.run_torchcubed(job, device="sim:0", compile=False, allowed_device_mem="12MB")
    job.check()
    assert meter.peak or name == "time-series"
