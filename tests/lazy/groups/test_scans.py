"""Grouped scans in each form of carry, against pandas."""

import cubed
import flox
import numpy as np
import pandas as pd
import pytest
import zarr

from torchcubed.lazy.groups.scans import SCANS

LENGTH = 300
INDEX = np.arange(LENGTH)
CASES = {
    "long stretches, from checkpoints": (INDEX // 130, 2),
    "stretches of any length": (np.repeat([5, 0, 3, 1, 4, 2], [2, 1, 200, 3, 3, 91]), 4),
    "short stretches, after a warm-up": (INDEX // 7, 20),
    "stretches that end with their chunks": (INDEX // 10, 50),
    "a few groups that recur, from checkpoints": (INDEX // 5 % 3, 4),
    "groups that recur, with one row to a chunk": (INDEX % 40, 1),
    "many groups in each chunk": (np.random.default_rng(0).integers(0, 50, LENGTH), 70),
    "uneven chunks": (INDEX % 3, (1, 140, 9, 150)),
}


@pytest.mark.parametrize("case", CASES)
def test_every_scan_on_several_workers(lazy_spec, case):
    labels, cut = CASES[case]
    rng = np.random.default_rng(1)
    data = rng.integers(-9, 9, (LENGTH, 3)).astype("float32")
    data[rng.random(data.shape) < [0, 0.3, 0.97]] = np.nan
    spec = lazy_spec(executor_name="threads", executor_options={"max_workers": 4})
    x = cubed.from_array(data, chunks=(cut, 3), spec=spec)
    table = pd.DataFrame(data)
    expected = {
        "cumsum": table.groupby(labels).cumsum(skipna=False),
        "nancumsum": table.fillna(0).groupby(labels).cumsum(),
        "ffill": table.groupby(labels).ffill(),
        "bfill": table.groupby(labels).bfill(),
    }
    results = cubed.compute(*(flox.groupby_scan(x.T, labels, func=name) for name in SCANS))
    for name, result in zip(SCANS, results, strict=True):
        np.testing.assert_array_equal(result.T, expected[name], name)


def test_more_groups_than_a_carry_can_hold(lazy_spec):
    data, labels = np.arange(12_000) % 7, np.arange(12_000) % 6000
    x = cubed.from_array(data, chunks=1000, spec=lazy_spec(allowed_mem="300kB"))
    expected = pd.Series(data).groupby(labels).cumsum()
    np.testing.assert_array_equal(flox.groupby_scan(x, labels, func="cumsum").compute(), expected)


@pytest.mark.parametrize("func", ["nancumsum", "bfill"])
@pytest.mark.parametrize("period", [24, 8760, None])
def test_forty_years_of_hourly_maps_are_not_stored(lazy_spec, tmp_path, func, period):
    hours = np.arange(350_640)
    labels = hours // 730 % 12 if period is None else hours // period
    stored = zarr.create_array(
        tmp_path / "maps", shape=(len(hours), 721, 1440), chunks=(1, 721, 1440), dtype="float32"
    )
    options = {"executor_name": "threads", "executor_options": {"max_workers": 64}}
    x = cubed.from_zarr(stored.store.root, spec=lazy_spec(allowed_mem="2GB", **options))
    result = flox.groupby_scan(x.T, labels, func=func).T
    plan = cubed.plan(result)
    assert plan.total_nbytes_written - result.nbytes <= 0.02 * x.nbytes
    assert plan.num_tasks >= 64
