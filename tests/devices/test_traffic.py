"""The bytes that cross the link to a device."""

import cubed
import numpy as np
import pytest
import zarr

import torchcubed
from benchmarks import field, field_jobs
from benchmarks.field_programs import PROGRAMS
from benchmarks.workloads import TINY
from tests.devices.test_placement import computed, devices_of, moved
from tests.devices.watch import watching
from tests.support import random, stored

DATA = random((64, 40, 50))


@pytest.fixture
def source(sim, make_spec, tmp_path):
    path = stored(tmp_path / "in", DATA, (8, 40, 50))
    return lambda **options: cubed.from_zarr(path, spec=make_spec(device="sim:0", **options))


def rechunked(x, chunks):
    return x if isinstance(x, np.ndarray) else x.rechunk(chunks)


COPIES = {
    "rechunk": lambda x: rechunked(x, (64, 5, 10)),
    "slice": lambda x: x[3:50:2, ::-1],
    "take": lambda x: x[[40, 2, 9]],
    "concat": lambda x: np.concatenate([x, x[:5]]),
    "stack": lambda x: np.stack([x, x]),
    "transpose": lambda x: x.T,
    "reshape": lambda x: x.reshape(64, -1),
    "roll": lambda x: np.roll(x, 3, 0),
    "repeat": lambda x: np.repeat(x, 2, 0),
    "pad": lambda x: np.pad(x, 1, "edge"),
}
WORK = {
    "sort": lambda x: np.sort(x, 0),
    "quantile": lambda x: np.nanquantile(x, 0.9, 0),
    "cumsum": lambda x: np.cumsum(x, 0),
    "fft": lambda x: abs(np.fft.rfft(x, axis=0)),
    "rechunked between": lambda x: rechunked(x + 1, (64, 5, 10)) * 2,
    "halo": lambda x: np.gradient(x, axis=0),
    "product": lambda x: np.tensordot(x, x, ((1, 2), (1, 2))),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_stays_on_the_host(source, name):
    report = computed(COPIES[name](source()), COPIES[name](DATA))
    assert devices_of(report) == {"cpu"} and not report.transfers


def test_storing_a_copy_stays_on_the_host(source, sim, tmp_path):
    cubed.to_zarr(source().rechunk((64, 5, 10)), tmp_path / "out")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out")[:], DATA)
    assert not sim.copies


@pytest.mark.parametrize("name", WORK)
def test_work_stays_on_the_device_and_data_crosses_once(source, name):
    expected = WORK[name](DATA)
    with watching("sim"):
        report = computed(WORK[name](source()), expected)
    assert not report.fallbacks
    assert DATA.nbytes <= moved(report, "cpu", "sim") < 1.01 * DATA.nbytes
    assert moved(report, "sim", "cpu") == expected.nbytes


def test_chunks_that_have_left_the_device_are_not_sent_back_to_be_copied(source):
    x = source(allowed_device_mem=DATA.nbytes)
    report = computed((x + 1).rechunk((64, 5, 10)), DATA + 1, max_workers=1)
    assert moved(report, "sim", "cpu") < 1.3 * DATA.nbytes
    assert moved(report, "cpu", "sim") < 1.3 * DATA.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("packing", field_jobs.PACKINGS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_job_of_the_field_uploads_its_input_as_stored_and_once(
    sim, tmp_path_factory, name, packing
):
    folder = tmp_path_factory.getbasetemp() / "field-on-devices"
    job = field_jobs.prepare(PROGRAMS[name], packing, 4 * TINY, folder)
    job.reset()
    with watching("sim"), torchcubed.Report() as report:
        field.run_torchcubed(job, device="sim:0", compile=False)
    job.check()
    inputs = sum(zarr.open_array(job.source / each).nbytes for each in job.program.inputs)
    if (name, packing) == ("time-series", "float32"):
        assert not sim.copies
    else:
        # The rest is labels, weights and coordinates.
        assert inputs <= moved(report, "cpu", "sim") < 1.1 * inputs
    assert moved(report, "sim", "cpu") <= sum(
        each.nbytes for each in zarr.open_group(job.output).array_values()
    )
    assert not report.fallbacks
