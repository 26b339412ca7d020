"""The benchmark of data beyond memory, on a few small maps: its values and its check of them."""

import pytest
import zarr

from benchmarks import large


@pytest.mark.parametrize("name", large.JOBS)
def test_each_job_is_right_and_a_wrong_value_is_noticed(tmp_path_factory, tmp_path, name):
    data = large.prepare(40, (6, 8), tmp_path_factory.getbasetemp())
    large.compute(name, "torchcubed", data, tmp_path)
    assert large.is_right(name, data, tmp_path / "output.zarr")
    result = zarr.open_array(tmp_path / "output.zarr", path="result", mode="r+")
    result[(-1,) * result.ndim] += 1
    assert not large.is_right(name, data, tmp_path / "output.zarr")
