"""What xarray shares and copies in memory, and values that depend on rare elements."""

import inspect
import itertools

import numpy as np
import pytest
import xarray as xr

from torchcubed.hooks.declaring import HOOKS
from torchcubed.runtime.schedule import schedule_of


@pytest.fixture
def ours(make_spec):
    return {"from_array_kwargs": {"spec": make_spec(executor_name="single-threaded")}}


DERIVED = """
a[0]; a[0, 1]; a.T; a.isel(x=[0, 1]); a.sel(x=slice(1, 2)); a.copy(); a.copy(deep=False); +a
a.ffill("x"); a.bfill("x"); a.fillna(0); a.pad(x=0); a.shift(x=0); a.roll(x=0); a.astype(a.dtype)
a.astype(a.dtype, copy=False); a.rolling(x=1).max(); a.coarsen(x=1).max(); a.interpolate_na("x")
a.expand_dims("z"); a.stack(z=["x", "y"]); a.reindex(x=a.x); a.sortby("x"); a.sum([]); a.round()
a.clip(); a.real; xr.concat([a], "x"); a.where(True); a.interp(x=a.x); a.cumsum([]); a.max([])
a.interp(x=a.x, method="nearest"); a.to_dataset(name="v").v; a.squeeze(); a.dropna("x")
"""


@pytest.mark.parametrize("dtype", [int, float])
def test_a_write_to_a_result_reaches_its_source_just_where_it_does_in_memory(dtype, ours):
    expected, found = {}, {}
    for line in DERIVED.strip().replace("\n", "; ").split("; "):
        held = xr.DataArray(np.ones((3, 2), dtype), {"x": [0, 1, 2]}, ("x", "y"))
        for a, sources in ((held.chunk(2, **ours), found), (held, expected)):
            eval(line, {"a": a, "xr": xr})[...] = 5
            sources[line] = a
    found = xr.Dataset(found).compute()
    assert [line for line, a in expected.items() if not a.equals(found[line])] == []


def test_operators_in_place_and_views_of_a_dataset(ours):
    held = xr.Dataset({"v": (("x", "y"), np.zeros((3, 2)))}, {"x": [0, 1, 2]})
    results = []
    for ds in (held.chunk(2, **ours), held):
        earlier, column = ds + 0, ds.v[:, 0]
        ds.v[0][1] = 5
        ds.v.loc[1:] += 2
        column *= 3
        results.append([earlier, column, ds])
    for got, wanted in zip(*results, strict=True):
        xr.testing.assert_equal(got.compute(), wanted)


def test_chunk_keeps_the_values_of_a_file_that_was_loaded(ours, tmp_path):
    xr.Dataset({"v": ("x", np.zeros(3))}).to_zarr(tmp_path / "v", consolidated=False)
    opened = xr.open_dataset(tmp_path / "v", engine="zarr", consolidated=False)
    values = opened.v.values
    chunked = opened.chunk(2, **ours)
    values[:] = 1
    assert chunked.v.values.tolist() == [0, 0, 0]


def test_labels_and_weights_in_memory_are_taken_as_they_were(ours):
    held = xr.DataArray([1.0, 2, 4, 8], {"x": [0, 1, 2, 3]})
    other = xr.DataArray(np.array([0, 1, 1, 2]), dims="x", name="other")
    wanted, got = (
        [a.groupby(other).sum(), a.groupby(other).cumsum(), a.weighted(other).mean(), a[other]]
        for a in (held, held.chunk(3, **ours))
    )
    other[:] = 0
    assert [a.values.tolist() for a in got] == [a.values.tolist() for a in wanted]


@pytest.mark.parametrize("last", ["2001-02-03", "NaT"])
def test_the_fields_of_computed_times_have_the_dtype_that_they_have_in_memory(last, ours):
    times = xr.DataArray(np.array(["2000-01-01", "2000-05-06", last], "M8[s]"))
    later = times.chunk(2, **ours) + np.timedelta64(1, "s")
    assert later.dt.year.dtype == times.dt.year.dtype
    xr.testing.assert_equal(later.dt.year.compute(), times.dt.year)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_covariance_with_infinities(ours):
    inf = np.inf
    rows = [[1, inf, 3, 4], [1, 5, 2, 2], [1, 2, 3, 9], [-inf, 0, 1, inf], [2, 1, np.nan, -inf]]
    rows += [[inf, inf, inf, inf], [3, 3, 3, 3]]
    pairs = np.array(list(itertools.product(rows, rows)))
    a, b = (xr.DataArray(pairs[:, side], dims=("pair", "y")) for side in (0, 1))
    for function in (xr.cov, xr.corr):
        got = function(a.chunk(y=2, **ours), b.chunk(y=2, **ours), "y")
        xr.testing.assert_allclose(got.compute(), function(a, b, "y"))


def test_no_hook_takes_a_keyword_that_its_target_leaves_to_the_user():
    for hook in (each for each in HOOKS if "**" in each.parameters):
        parameters = inspect.signature(hook.replacement).parameters.values()
        named = {each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD}
        assert named <= set(hook.parameters.split(", ")), hook.target


@pytest.mark.parametrize("dim", ["dataset", "original", "options"])
def test_a_dimension_may_have_any_name(dim, ours):
    held = xr.Dataset({"v": (dim, [0.0, 2.0])}, {dim: [0, 2]})
    for ds in (held, held.chunk(**{dim: 1}, **ours)):
        assert ds.interp(**{dim: [1]}).v.values.tolist() == [1]


@pytest.mark.parametrize("name", ["idxmax", "idxmin"])
def test_the_label_of_an_extreme_takes_one_pass(name, ours, tmp_path):
    values = np.random.default_rng(0).random((40, 5), "f4")
    values[::3, 0], values[:, 1], values[7, 2], values[9, 2] = np.nan, np.nan, np.inf, -np.inf
    whole = xr.DataArray(values, {"t": np.arange(40) * 2}, ("t", "x"), "v", {"units": "K"})
    whole.to_zarr(tmp_path / "v", encoding={"v": {"chunks": (10, 5)}}, consolidated=False)
    opened = xr.open_zarr(tmp_path / "v", consolidated=False, **ours).v
    found = getattr(opened, name)("t", keep_attrs=True)
    xr.testing.assert_identical(found.compute(), getattr(whole, name)("t", keep_attrs=True))
    steps = schedule_of(found.data.plan()).steps.values()
    assert sum(any(step.variables[x].shape == (40, 5) for x in step.rereads) for step in steps) == 1
