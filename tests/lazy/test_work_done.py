"""A lookup or a slice does work in proportion to what it gives."""

import cubed
import numpy as np
import pytest
import xarray as xr
import zarr

import torchcubed
from torchcubed import lazy
from torchcubed.compat import stores
from torchcubed.lazy.reductions import searching
from torchcubed.lazy.shapes import lookups


@pytest.mark.parametrize("blend", [None, "linear"])
def test_a_small_slice_of_map_tiles_runs_the_tiles_that_it_touches(make_spec, blend):
    tiles, data = [], np.random.default_rng(0).random((128, 128), "f4")
    x = cubed.from_array(data.copy(), chunks=128, spec=make_spec())
    y = torchcubed.map_tiles(
        lambda batch: tiles.append(len(batch)) or batch * 2, x, tile=(16, 16), halo=2, blend=blend
    )
    x[:] = 0
    for key, touched in [(np.s_[20:25, 36:40], 1), (np.s_[20, 40:20:-1], 2), (np.s_[1:], 64)]:
        tiles.clear()
        np.testing.assert_allclose(y[key].compute(), data[key] * 2, rtol=1e-5)
        assert sum(tiles) == ({1: 9, 2: 12, 64: 64}[touched] if blend else touched)


class Counting(np.ndarray):
    """A chunk that counts the elements that are taken from it."""

    taken = 0

    def __getitem__(self, key):
        found = np.asarray(self)[key]
        Counting.taken += found.size
        return found


def test_a_lookup_takes_each_point_from_one_chunk():
    data, index = np.arange(1000) * 3, np.random.default_rng(0).integers(-1000, 1000, 500)
    chunks = (each.view(Counting) for each in np.split(data, 20))
    found = lookups._look_up([lookups.Indexed(0, 1000, 50)], (), 1, chunks, index)
    assert found.tolist() == data[index].tolist() and Counting.taken == 500


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_looks_for_each_value_in_one_piece_of_a_table(side, mocker):
    rng = np.random.default_rng(0)
    table, values = np.sort(rng.integers(0, 50, 400)).astype("f8"), rng.integers(-2, 53, 300) / 1
    table[-30:], values[:5] = np.nan, np.nan
    expected, search = np.searchsorted(table, values, side), mocker.spy(np, "searchsorted")
    found = searching._merged_with(iter(np.split(table, 20)), values, side)
    assert found.tolist() == expected.tolist()
    assert sum(len(call.args[1]) for call in search.call_args_list) <= 300 + 20


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", ["f4", "u2", "M8[D]", "U3"])
def test_searchsorted_in_a_table_of_many_pieces(make_spec, side, dtype):
    rng, spec = np.random.default_rng(0), make_spec(allowed_mem="2MB")
    table = np.sort(rng.integers(1, 900, 30_000).astype(dtype))
    values = rng.integers(0, 999, (20, 30)).astype("f8" if dtype == "u2" else dtype)
    a, v = cubed.from_array(table, 5000, spec=spec), cubed.from_array(values, 16, spec=spec)
    for key in (..., (3, 3)):
        found = lazy.searchsorted(a, v[key], side).compute()
        np.testing.assert_array_equal(found, np.searchsorted(table, values[key], side))


def test_planning_looks_up_each_stored_array_once_not_each_pair(make_spec, tmp_path, mocker):
    def looks(count):
        spec, root = make_spec(), tmp_path / str(count)
        arrays = [zarr.create_array(root / str(i), data=np.ones(2)) for i in range(2 * count)]
        sources = [cubed.from_array(each, spec=spec) + 1 for each in arrays[:count]]
        spy.reset_mock()
        lazy.store(sources, arrays[count:])
        return spy.call_count

    spy = mocker.spy(stores, "places_of")
    assert 0 < looks(12) <= 4 * looks(3)


def test_single_rows_are_joined_for_a_product_with_each_other(make_spec):
    values = np.random.default_rng(0).random((300, 40))
    x = cubed.from_array(values, chunks=(1, 40), spec=make_spec())
    assert (x @ x.T).npartitions <= 32
    assert (x @ values.T).chunks[0] == x.chunks[0]
    np.testing.assert_allclose(x @ x.T, values @ values.T)
    np.testing.assert_allclose(x.T @ x, values.T @ values)


def test_a_fitted_trend_is_made_in_the_chunks_of_its_reader(make_spec):
    values = np.random.default_rng(0).random((300, 100, 100))
    held = xr.DataArray(values, {"t": np.arange(300.0)}, ["t", "y", "x"])
    x = held.copy(data=cubed.from_array(values, (30, 100, 100), spec=make_spec(allowed_mem="2GB")))
    found, right = (y - xr.polyval(y.t, y.polyfit("t", 1).polyfit_coefficients) for y in (x, held))
    assert "rechunk" not in str(torchcubed.explain(found.data))
    np.testing.assert_allclose(found, right, atol=1e-9)
