import cubed
import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr

import torchcubed
from torchcubed import lazy

GRID = np.arange(35).reshape(5, 7)


@pytest.fixture
def of(lazy_spec):
    return lambda values, chunks=2: cubed.from_array(np.array(values), chunks, spec=lazy_spec())


@pytest.mark.parametrize(
    ("values", "function"),
    [
        ([2**53 + 2, 1, 2], lambda c: c + 1),
        ([1, 2, 3], lambda c: c / 2),
        ([1j, 2, 3], lambda c: c * c),
        (["007", "8", "9"], lambda c: c),
        (np.arange(3).astype("M8[s]"), lambda c: c + np.timedelta64(1, "ms")),
        (np.ones(3, "f4"), np.sqrt),
        ([1, 2, 3, 4], lambda c: c + c[1] * 0),
    ],
)
def test_the_dtype_is_inferred(of, values, function):
    want = function(np.array(values))
    for y in (
        lazy.map_blocks(function, of(values)),
        lazy.map_overlap(function, of(values), depth=0, chunks=(2,)),
    ):
        np.testing.assert_array_equal(np.asarray(y.compute()), want, strict=True)


def test_functions_of_tensors_are_inferred_too(of):
    model = torchcubed.tensor_function(torch.nn.Linear(7, 7))
    assert lazy.map_blocks(model, of(GRID.astype("f4"), (2, 7))).dtype == "f4"
    assert lazy.map_blocks(lambda c: c.tensor > 1, of(GRID)).dtype == bool


def test_a_function_that_cannot_be_tried_needs_a_dtype(of):
    with pytest.raises(ValueError, match="give dtype="):
        lazy.map_blocks(lambda c: c[9], of(GRID))


def test_arguments_that_are_not_arrays_arrive_as_they_are(of):
    def scale(factor, c, mode):
        return c * factor if type(factor) is float and mode is None else c

    y = lazy.map_blocks(scale, 0.5, of(GRID.astype("f4")), None)
    np.testing.assert_array_equal(np.asarray(y.compute()), GRID.astype("f4") / 2, strict=True)


LOSSY = {
    "fractions": lambda x: lazy.map_blocks(lambda c: c / 2, x, dtype=int),
    "a ufunc": lambda x: lazy.map_blocks(np.sqrt, x, dtype=int),
    "nan": lambda x: lazy.map_blocks(lambda c: c * np.nan, x, dtype=int),
    "overflow": lambda x: lazy.map_blocks(lambda c: c * 100, x, dtype="u1"),
    "sign": lambda x: lazy.map_blocks(lambda c: -c, x, dtype="u8"),
    "truth": lambda x: lazy.map_blocks(lambda c: c, x, dtype=bool),
    "complex": lambda x: lazy.map_blocks(lambda c: c * 1j, x, dtype=float),
    "text": lambda x: lazy.map_blocks(lambda c: c.astype(str), x, dtype=float),
    "long text": lambda x: lazy.map_blocks(lambda c: c.astype(str), x, dtype="U1"),
    "times": lambda x: lazy.map_blocks(lambda c: c.astype("m8[ms]"), x, dtype="m8[s]"),
    "masked": lambda x: lazy.map_blocks(lambda c: np.ma.masked_less(c, 3), x),
    "overlap": lambda x: lazy.map_overlap(lambda c: c / 2, x, depth=1, dtype=int),
    "vectorize": lambda x: lazy.apply_gufunc(
        lambda v: v / 2 if v > 5 else 0, "()->()", x, vectorize=True
    ),
    "along": lambda x: lazy.apply_along_axis(lambda v: v.sum() / 2 if v[1] > 1 else 0, 1, x),
    "template": lambda x: (a := xr.DataArray(x)).map_blocks(lambda c: c / 2, template=a),
    "apply_ufunc": lambda x: xr.apply_ufunc(
        lambda c: c / 2, xr.DataArray(x), dask="parallelized", output_dtypes=[int]
    ),
}


@pytest.mark.parametrize("name", LOSSY)
def test_a_cast_that_would_change_values_is_refused(of, name):
    with pytest.raises(ValueError, match=r"cannot hold\. Declare the dtype"):
        LOSSY[name](of(GRID)).compute()


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(lambda c: c / 3, "f4"), (lambda c: c * 2.0, "i2"), (lambda c: c, "u1"), (lambda c: c, "f4")],
)
def test_a_cast_that_only_rounds_is_made(of, function, dtype):
    found = lazy.map_blocks(function, of(GRID), dtype=dtype).compute()
    np.testing.assert_array_equal(np.asarray(found), function(GRID).astype(dtype), strict=True)


def test_masked_values_become_nan(of):
    found = lazy.map_blocks(lambda c: np.ma.masked_less(c, 3), of(GRID), dtype=float).compute()
    np.testing.assert_array_equal(found, np.where(GRID < 3, np.nan, GRID))
    means = lazy.apply_along_axis(lambda v: np.ma.masked_less(v, 7).mean(), 1, of(GRID))
    np.testing.assert_array_equal(means.compute(), [np.nan, 10, 17, 24, 31])


ROW = GRID[:1]
CALLS = {
    "broadcast": lambda m, of, f: m.map_blocks(
        f, of(GRID, 3), 5, of(ROW, 3), of(ROW[0], 3), dtype=int
    ),
    "inferred": lambda m, of, f: m.map_blocks(f, of(GRID, (2, 4))),
    "dropped": lambda m, of, f: m.map_blocks(f, of(GRID, 3), drop_axis=0, dtype=int),
    "new": lambda m, of, f: m.map_blocks(f, of(GRID, 3), new_axis=1, chunks=(1, 2, 1), dtype=int),
    "halo": lambda m, of, f: m.map_overlap(
        f, of(GRID, (3, 4)), depth=(1, 2), boundary="reflect", trim=True, dtype=int
    ),
    "halo inside": lambda m, of, f: m.map_overlap(
        f, of(GRID, (3, 4)), depth=1, boundary="none", trim=True, dtype=int
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_block_info_is_dasks(of, name):
    def infos(module, of):
        seen = {}

        def note(*_, block_info=None):
            if not isinstance(block_info, dict):
                return np.zeros(1, int)
            seen[block_info[None]["chunk-location"]] = block_info
            return np.zeros(block_info[None]["chunk-shape"], int)

        CALLS[name](module, of, note).compute()
        return seen

    assert infos(lazy, of) == infos(da, da.from_array) != {}


def test_chunks_are_made_from_block_info_alone(lazy_spec):
    def positions(block_info=None):
        return np.arange(*block_info[None]["array-location"][0])

    y = lazy.map_blocks(positions, chunks=((3, 3, 1),), dtype=int, spec=lazy_spec())
    assert y.compute().tolist() == list(range(7))
