"""Checks for any type of accelerator. A module that imports them supplies `device`."""

import cubed
import numpy as np
import pytest
import zarr

import torchcubed
from tests.devices import everyday
from tests.devices.watch import is_a_lack, watching
from torchcubed.devices.names import resolve_devices

__all__ = [
    "test_a_small_device_budget_spills",
    "test_an_everyday_job_is_right_and_stays_on_the_device",
    "test_every_chunk_arrives_when_streaming",
    "test_every_device_works_and_an_input_goes_up_once",
]

SHAPE, CHUNKS = (24, 256, 300), (1, 256, 300)  # large enough for pinned buffers and streams


def stored(path, spec):
    """Each chunk has values of its own, so that a buffer reused too soon shows."""
    data = np.random.default_rng(0).random(SHAPE, np.float32)
    data += np.arange(SHAPE[0], dtype=np.float32)[:, None, None]
    zarr.create_array(path, data=data, chunks=CHUNKS, compressors=None)
    return cubed.from_zarr(path, spec=spec), data


@pytest.mark.parametrize("executor", ["single-threaded", "threads"])
def test_every_chunk_arrives_when_streaming(device, make_spec, tmp_path, executor):
    x, data = stored(tmp_path / "in", make_spec(device=device, executor_name=executor))
    np.testing.assert_array_equal(np.asarray((x + x).compute(max_workers=4)), data + data)


def test_every_device_works_and_an_input_goes_up_once(device, make_spec, tmp_path):
    x, data = stored(tmp_path / "in", make_spec(device=device))
    with torchcubed.Report() as report:
        found = (x - cubed.max(x, axis=0)).compute(max_workers=4)
    np.testing.assert_array_equal(np.asarray(found), data - data.max(0))
    assert sum(each.nbytes for each in report.transfers if each.source == "cpu") == data.nbytes
    assert sum(each.nbytes for each in report.transfers if each.target == "cpu") == data.nbytes
    with torchcubed.Report() as report:
        (x + 1).compute(max_workers=4)
    assert {each.device for each in report.chunks} == set(map(str, resolve_devices((device,))))


def test_a_small_device_budget_spills(device, make_spec, tmp_path):
    spec = make_spec(device=f"{device}:0", allowed_device_mem="6MB")
    x, data = stored(tmp_path / "in", spec)
    y = cubed.map_blocks(lambda chunk: chunk + chunk, x, dtype=x.dtype)
    with torchcubed.Report() as report:
        found = (y - cubed.max(y)).compute(max_workers=2)
    np.testing.assert_array_equal(np.asarray(found), 2 * data - 2 * data.max())
    assert sum(each.nbytes for each in report.transfers if each.target == "cpu") > data.nbytes


@pytest.mark.parametrize("name", everyday.JOBS)
def test_an_everyday_job_is_right_and_stays_on_the_device(device, make_spec, tmp_path, name):
    lazy, expected = everyday.JOBS[name](make_spec(device=device), tmp_path)
    with watching(device), torchcubed.Report() as report:
        everyday.assert_right(lazy, expected)
    assert any(each.target.startswith(device) for each in report.transfers)
    left = [each for each in report.fallbacks if not is_a_lack(each.reason, device)]
    assert [each.function for each in left] == (["dask"] if name == "dask source" else [])
