"""xarray's appends and regions."""

import cubed
import numpy as np
import pytest
import xarray as xr
import zarr
from xarray.testing import assert_identical

from tests.stores import Watched, contents
from torchcubed.lazy import finish_write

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


def part(start, stop):
    return WHOLE.isel(time=slice(start, stop))


@pytest.mark.parametrize("compute", [True, False])
def test_an_append_whose_labels_are_there_is_not_made_again(tmp_path, spec, compute):
    def append(dataset):
        later = dataset.to_zarr(root, append_dim="time", compute=compute)
        compute or later.compute()

    packing = {"chunks": (2, 3), "dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    root, named = tmp_path / "a", WHOLE.assign(name=("time", np.array(list("abcdefghij"), object)))
    named.isel(time=slice(3)).to_zarr(root, encoding={"a": packing})
    for days in [(3, 7), (7, 10), (7, 10), (3, 7)]:
        append(lazy(named.isel(time=slice(*days)), spec))
    assert_identical(read(root), named)
    other = named.isel(time=slice(3, 7))
    with pytest.raises(ValueError, match="region='auto'"):
        append(lazy(other.assign(a=other.a + 1), spec))
    assert_identical(read(root), named)


def test_text_labels_show_a_repeat_too(tmp_path, spec):
    named = WHOLE.assign_coords(time=np.array(list("zyxabcmnop"), object))
    named.isel(time=slice(3)).to_zarr(tmp_path / "a")
    for compute in (False, True, True):
        rest = lazy(named.isel(time=slice(3, None)), spec)
        rest.to_zarr(tmp_path / "a", append_dim="time", compute=compute)
    assert_identical(read(tmp_path / "a"), named)


def test_labels_that_begin_again_are_appended(tmp_path, spec):
    root = begun(tmp_path / "a")
    for _ in range(2):
        lazy(part(0, 3), spec).to_zarr(root, append_dim="time")
    np.testing.assert_array_equal(read(root).a, np.tile(part(0, 3).a, (3, 1)))


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0]])
def test_queued_appends_that_share_chunks_are_computed_in_any_order(tmp_path, spec, order):
    root = begun(tmp_path / "a", encoding={"chunks": (4, 3)})
    parts = [lazy(part(*days), spec) for days in [(3, 5), (5, 6), (6, 10)]]
    queue = [each.to_zarr(root, append_dim="time", compute=False) for each in parts]
    for index in order:
        queue[index].compute()
    assert_identical(read(root), WHOLE)


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_template_without_labels_is_made_again_once_it_is_filled(tmp_path, spec, is_filled):
    root, template = tmp_path / "a", lazy(part(3, 6), spec).drop_vars("time")
    part(0, 3).drop_vars("time").to_zarr(root, encoding={"a": {"chunks": (2, 3)}})
    template.to_zarr(root, append_dim="time", compute=False)
    if is_filled:
        zarr.open_array(root / "a")[3] = 1
    moved = root.rename(tmp_path / "b")  # so this process knows no more of it than another would
    template.to_zarr(moved, append_dim="time", compute=False).compute()
    assert read(moved).sizes["time"] == (9 if is_filled else 6)
    np.testing.assert_array_equal(read(moved).a[-3:], part(3, 6).a)
    assert not list(moved.rglob(".torchcubed"))


def test_a_store_that_is_half_overwritten_is_not_read(tmp_path, spec):
    store = Watched(zarr.storage.LocalStore(root := begun(tmp_path / "a", 10)))
    store.failing = {"a/c/3/0"}
    with pytest.raises(OSError, match="c/3/0"):
        lazy(WHOLE + 1, spec).to_zarr(store, mode="r+")
    opened = xr.open_zarr(root, chunked_array_type="cubed", from_array_kwargs={"spec": spec})
    with pytest.raises(ValueError, match=f"finish_write\\('{root}'\\)"):
        opened.a.sum().compute()
    assert finish_write(root)
    assert_identical(opened.compute(), WHOLE + 1)
