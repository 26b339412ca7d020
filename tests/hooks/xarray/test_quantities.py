"""An xarray object whose lazy array is inside pint's quantity stays lazy, and keeps its units."""

import cubed
import numpy as np
import pint
import pytest
import xarray as xr

import torchcubed
from torchcubed import lazy

UNITS = pint.UnitRegistry(force_ndarray_like=True)
VALUES = np.where(np.arange(24) % 7 == 3, np.nan, np.arange(24.0)).reshape(6, 4)

pytestmark = pytest.mark.filterwarnings("error::pint.UnitStrippedWarning")


def plain(q):
    return q.copy(data=q.data.magnitude)


CALLS = {
    "sum": lambda q: q.sum("t"),
    "std": lambda q: q.std("t"),
    "convert": lambda q: q + UNITS.Quantity(1, "km"),
    "where": lambda q: q.where(plain(q) > 5, UNITS.Quantity(1, "km")),
    "fillna": lambda q: q.fillna(UNITS.Quantity(2, "cm")),
    "dot": lambda q: xr.dot(q, plain(q), dim="x"),
    "weighted": lambda q: q.weighted(xr.DataArray(np.arange(6), dims="t")).mean("t"),
    "concat": lambda q: xr.concat([q, q.copy(data=q.data.to("km"))], "t"),
}


def quantities(data):
    return xr.DataArray(UNITS.Quantity(data, "m"), dims=("t", "x"))


@pytest.fixture
def lengths(make_spec):
    return quantities(lazy.from_array(VALUES, (2, 4), spec=make_spec()))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_calls_are_lazy_and_right(call, lengths):
    with cubed.raise_if_computes():
        result = call(lengths)
    assert isinstance(result.data.magnitude, cubed.Array)
    report = torchcubed.Report()
    found, expected = result.compute(callbacks=[report]).data, call(quantities(VALUES)).data
    assert found.units == expected.units
    np.testing.assert_allclose(found.magnitude, expected.magnitude)
    assert report.chunks and not report.fallbacks


def test_a_dataset_is_rechunked_persisted_and_computed(lengths):
    both = xr.Dataset({"q": lengths, "bare": plain(lengths)}).chunk(t=3).persist()
    assert isinstance(both.q.data.magnitude, cubed.Array) and both.chunks["t"] == (3, 3)
    computed = both.compute()
    np.testing.assert_array_equal(computed.q.data.m_as("m"), VALUES)
    np.testing.assert_array_equal(computed.bare.data, VALUES)


def test_an_array_like_a_quantity_is_ours(lazy_spec):
    x = lazy.from_array(VALUES, (2, 3), spec=lazy_spec())
    like = xr.full_like(xr.DataArray(UNITS.Quantity(x, "m")), 2)
    assert type(like.data) is type(x) and like.data.spec == x.spec
    np.testing.assert_array_equal(like, np.full(x.shape, 2.0))
