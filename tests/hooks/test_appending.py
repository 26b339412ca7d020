"""xarray's appends and regions."""

import cubed
import numpy as np
import pytest
import xarray as xr
from xarray.testing import assert_identical

from tests.stores import contents

DAYS = np.arange("2000-01-01", "2000-01-11", dtype="M8[D]").astype("M8[ns]")
WHOLE = xr.Dataset(
    {"a": (("time", "x"), np.arange(30.0).reshape(10, 3)), "static": ("x", [7, 8, 9])},
    {"time": DAYS},
)

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture
def spec(make_spec):
    return make_spec(executor_name="single-threaded")


def lazy(dataset, spec, days=2):
    return dataset.assign(
        a=dataset.a.copy(data=cubed.from_array(dataset.a.values, (days, 3), spec=spec))
    )


def begun(root, days=3, encoding=None, **options):
    encoding = {"a": encoding or {"chunks": (2, 3)}}
    WHOLE.isel(time=slice(days)).to_zarr(root, encoding=encoding, **options)
    return root


def read(root, **options):
    return xr.open_zarr(root, chunks=None, **options).load()


@pytest.mark.parametrize(
    ("encoding", "zarr_format"),
    [
        ({"chunks": (2, 3)}, 2),
        ({"chunks": (1, 3), "shards": (4, 3)}, 3),
        ({"chunks": (4, 2), "dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}, 3),
    ],
)
def test_appends_that_begin_inside_a_chunk(tmp_path, spec, encoding, zarr_format):
    root = begun(tmp_path / "a", encoding=encoding, zarr_format=zarr_format)
    for start, stop in [(3, 4), (4, 5), (5, 10)]:
        lazy(WHOLE.isel(time=slice(start, stop)), spec).to_zarr(root, append_dim="time")
        assert_identical(read(root), WHOLE.isel(time=slice(stop)))


def test_a_region_of_one_day(tmp_path, spec):
    root, expected = begun(tmp_path / "a", 10, {"chunks": (4, 3)}), WHOLE.copy(deep=True)
    for days, region in [(slice(5, 6), "auto"), (slice(1, 9), {"time": slice(1, 9)})]:
        expected.a[days] *= -2
        lazy(expected[["a"]].isel(time=days), spec).to_zarr(root, region=region)
        assert_identical(read(root), expected)


def test_a_refused_append_changes_no_byte(tmp_path, make_spec, spec):
    root = begun(tmp_path / "a")
    before, rest = contents(root), WHOLE.isel(time=slice(3, None)).assign_attrs(note="new")
    with pytest.raises(ValueError, match="allowed_mem"):
        lazy(rest.assign(b=rest.a), make_spec(allowed_mem=50)).to_zarr(root, append_dim="time")
    with pytest.raises(ValueError, match="Mismatched dtypes"):
        lazy(rest.assign(a=rest.a.astype("U4")), spec).to_zarr(root, append_dim="time")
    with pytest.raises(TypeError, match="attr"):
        lazy(rest.assign(b=rest.a.assign_attrs(bad=object())), spec).to_zarr(
            root, append_dim="time"
        )
    assert contents(root) == before


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_append_that_fails_is_taken_back(tmp_path, spec, zarr_format):
    def fail_late(chunk):
        if float(chunk[0, 0]) > 25:
            raise OSError("the source is gone")
        return chunk

    root = begun(tmp_path / "a", zarr_format=zarr_format)
    rest = lazy(WHOLE.isel(time=slice(3, None)), spec)
    failing = rest.a.copy(data=cubed.map_blocks(fail_late, rest.a.data, dtype=float))
    with pytest.raises(OSError, match="gone"):
        rest.assign(a=failing, extra=rest.static).to_zarr(root, append_dim="time")
    for consolidated in (True, False):
        assert_identical(read(root, consolidated=consolidated), WHOLE.isel(time=slice(3)))
    rest.to_zarr(root, append_dim="time")
    assert_identical(read(root), WHOLE)


def test_a_store_is_appended_to_and_replaced_by_what_is_read_from_it(tmp_path, spec):
    def opened():
        return xr.open_zarr(root, chunked_array_type="cubed", from_array_kwargs={"spec": spec})

    root, first = begun(tmp_path / "a"), WHOLE.a.values[:3]
    (opened()[["a"]] + 100).assign(time=DAYS[3:6]).to_zarr(root, append_dim="time")
    np.testing.assert_array_equal(read(root).a, np.concat([first, first + 100]))
    expected = read(root).isel(time=slice(1, None)) * 2
    (opened().isel(time=slice(1, None)) * 2).to_zarr(root, mode="w")
    assert_identical(read(root), expected)
