"""Plans for forty years of hourly maps, as `cubed.plan` counts them. The stores have no data."""

import cubed
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import torchcubed
from tests.plan.climate_jobs import JOBS
from tests.support import LONG
from torchcubed.runtime.schedule import schedule_of

HOURS, WORKERS = 350_640, 64
SURFACE = {"time": HOURS, "lat": 721, "lon": 1440}
ALOFT = {"time": HOURS, "level": 37, "lat": 721, "lon": 1440}
LAYOUTS = {
    "levels": (ALOFT, (1, 37, 721, 1440)),
    "maps": (SURFACE, (1, 721, 1440)),
    "one_level": (ALOFT, (1, 1, 721, 1440)),
    "days": (SURFACE, (24, 721, 1440)),
    "tiles": (SURFACE, (8760, 50, 50)),
}
PACKING = {"scale_factor": 0.01, "add_offset": 270.0, "_FillValue": -32767}
SOME_JOBS = ["std", "daily", "anomalies", "rolling_month", "cumsum", "dry_spell", "high_pass"]
LONG_WINDOWS = ["rolling_year", "rolling_std", "low_pass_error"]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Gives a Dataset of two variables, which is opened once for all tests."""
    folder, datasets = tmp_path_factory.mktemp("terabytes"), {}
    spec = cubed.Spec(
        str(folder / "work"),
        allowed_mem="2GB",
        array_namespace=torchcubed,
        executor_name="threads",
        executor_options={"max_workers": WORKERS},
    )
    coords = {
        "time": pd.date_range("1980", periods=HOURS, freq="h"),
        "lat": np.linspace(-90, 90, 721),
    }

    def dataset(layout, packed=False):
        if (layout, packed) not in datasets:
            (sizes, chunks), path = LAYOUTS[layout], folder / f"{layout}-{packed}.zarr"
            for name in "uv":
                zarr.open_group(path).create_array(
                    name,
                    shape=tuple(sizes.values()),
                    chunks=chunks,
                    dtype="i2" if packed else "f4",
                    dimension_names=list(sizes),
                    attributes=PACKING if packed else {},
                )
            options = {"chunked_array_type": "cubed", "from_array_kwargs": {"spec": spec}}
            stored = xr.open_zarr(path, chunks={}, consolidated=False, **options)
            datasets[layout, packed] = stored.assign_coords(coords)
        return datasets[layout, packed]

    return dataset


def check(inputs, results, most, planned=None):
    plan = cubed.plan(*(planned or results))
    steps = schedule_of(plan).steps.values()
    scratch = plan.total_nbytes_written - sum(each.nbytes for each in results)
    assert scratch <= most * sum(each.nbytes for each in inputs)
    assert plan.total_nchunks_written <= 20 * sum(x.npartitions for x in (*inputs, *results))
    assert max(step.num_tasks for step in steps) >= WORKERS
    assert plan.max_projected_mem <= 2e9


def is_quick(layout, name):
    """Cubed lists every chunk of each new array, which is slow with one for each hour."""
    return layout == "tiles" or (layout == "levels" and name in (*SOME_JOBS, "percentile"))


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        pytest.param(layout, name, marks=() if is_quick(layout, name) else pytest.mark.slow)
        for layout in LAYOUTS
        for name in JOBS
        if LONG or is_quick(layout, name) or layout == "maps" or name in SOME_JOBS
    ],
)
def test_only_a_transposition_is_stored(opened, layout, name):
    x, (job, most) = opened(layout).u, JOBS[name]
    check([x.data], [job(x).data], most)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*SOME_JOBS, *LONG_WINDOWS, "daily_percentile", "percentile", "series"]
)
@pytest.mark.parametrize("layout", ["levels", "maps"])
def test_packed_values_are_unpacked_piece_by_piece(opened, layout, name):
    x, (job, most) = opened(layout, packed=True).u, JOBS[name]
    check([x.data], [job(x).data], most)


@pytest.mark.slow
@pytest.mark.parametrize("name", SOME_JOBS)
@pytest.mark.parametrize("layout", ["levels", "days"])
def test_several_variables(opened, layout, name):
    ds, (job, most) = opened(layout), JOBS[name]
    inputs = [ds.u.data, ds.v.data]
    check(inputs, [each.data for each in job(ds).values()], most)
    check(inputs, [job(np.hypot(ds.u, ds.v)).data], most)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SOME_JOBS, "monthly_percentile", "series"])
@pytest.mark.parametrize("layout", ["levels", "maps"])
def test_a_result_is_written_with_no_copy(opened, tmp_path, layout, name):
    x, (job, most) = opened(layout).u, JOBS[name]
    result = job(x).data
    target = zarr.create_array(
        tmp_path / "out.zarr", shape=result.shape, chunks=result.chunksize, dtype=result.dtype
    )
    check([x.data], [result], most, cubed.store([result], [target], compute=False))


@pytest.mark.parametrize(("name", "most"), [("mean", 3), ("daily", 3), ("rolling_day", 5)])
def test_a_chunk_is_cut_into_few_pieces(opened, name, most):
    x = opened("levels").u
    steps = schedule_of(cubed.plan(JOBS[name][0](x).data)).steps.values()
    reads = [
        count
        for step in steps
        for array, count in step.rereads.items()
        if step.variables[array].shape == x.shape
    ]
    assert 1 < sum(reads) <= most
