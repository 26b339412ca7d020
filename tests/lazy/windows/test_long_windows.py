"""Windows that are far longer than a task can hold, over one map or a few to a chunk."""

import cubed
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose

from torchcubed import lazy
from torchcubed.lazy.windows import sliding
from torchcubed.runtime.schedule import schedule_of


def reads_of(result, x):
    steps = schedule_of(cubed.plan(result)).steps.values()
    return sum(step.rereads.get(x.name, 0) for step in steps)


@pytest.mark.parametrize(
    ("name", "window", "step", "min_count", "center"),
    [
        ("mean", 16, 1, None, False),
        ("sum", 23, 1, 1, True),
        ("std", 30, 2, 5, False),
        ("max", 13, 3, 2, True),
        ("count", 7, 1, 0, False),
        ("argmin", 19, 1, 1, False),
        ("argmax_last", 26, 4, 3, True),
    ],
)
def test_short_segments_give_what_one_chunk_does(
    lazy_spec, monkeypatch, name, window, step, min_count, center
):
    random = np.random.default_rng(window)
    values = random.integers(0, 5, (67, 6)).astype("f8")
    values[random.random(values.shape) < 0.03] = np.nan
    values[20:45, 0], values[9, 1], values[3, 2] = np.nan, np.inf, 1e200 if name != "std" else 9
    spec = lazy_spec(executor_name="threads", executor_options={"max_workers": 3})
    whole, x = (cubed.from_array(values, chunks=(n, 6), spec=spec) for n in (67, step))
    wanted = lazy.rolling(whole, name, window, 0, min_count, center).compute()
    monkeypatch.setattr(sliding, "WIDE_ROW", 1)
    monkeypatch.setattr(sliding, "_is_worth_two_reads", lambda *_: True)
    found = lazy.rolling(x, name, window, 0, min_count, center).compute()
    assert_allclose(found, wanted, 1e-12)


def test_a_window_of_several_times_the_memory_reads_its_input_twice(lazy_spec, tmp_path):
    values = np.random.default_rng(0).integers(0, 9, (700, 1 << 14), "i1").astype("f4")
    zarr.create_array(tmp_path / "in.zarr", data=values, chunks=(1, 1 << 14))
    x = cubed.from_zarr(tmp_path / "in.zarr", spec=lazy_spec(allowed_mem="8MB"))
    sums = lazy.rolling(x, "sum", 600, 0, 1)
    assert reads_of(sums, x) <= 2
    totals = values.cumsum(0)
    totals[600:] -= totals[:-600].copy()
    assert_allclose(sums.max(axis=1).compute(), totals.max(axis=1))
