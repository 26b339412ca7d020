"""Records in which a field has a shape, or fields of its own."""

import numpy as np
import pytest

import torchcubed
from torchcubed import lazy
from torchcubed.lazy.dispatch.results import as_numpy

DTYPE = np.dtype([("grid", "f4", (3, 2)), ("id", "i2"), ("at", [("y", "f8"), ("x", "u1")])])


def records():
    values = np.zeros((7, 2), DTYPE)
    values["grid"] = np.arange(84).reshape(7, 2, 3, 2)
    values["id"] = values["at"]["x"] = np.arange(14).reshape(7, 2)
    return values


def assigned(key, value):
    def call(x):
        x[key] = value
        return x

    return call


CALLS = {
    "all": lambda x: x,
    "shaped": lambda x: x["grid"],
    "plain": lambda x: x["id"] + 1,
    "nested": lambda x: x["at"][1:],
    "inner": lambda x: x["at"]["x"],
    "element": lambda x: x[3, 1]["grid"],
    "moved": lambda x: x[[6, 0, 3]].T.reshape(-1),
    "joined": lambda x: np.concatenate([x[1:], x])["grid"].sum(axis=(0, 3)),
    "set shaped": assigned("grid", [1, 2]),
    "set plain": assigned("id", 9),
    "set nested": assigned("at", records()["at"][::-1]),
    "set row": assigned(2, records()[5]),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("optimize_graph", [True, False])
def test_calls_agree_with_numpy(call, optimize_graph, lazy_spec):
    x = lazy.from_array(records(), (3, 1), spec=lazy_spec())
    found = as_numpy(call(x).compute(optimize_graph=optimize_graph))
    np.testing.assert_array_equal(found, call(records()), strict=True)


def test_they_persist_but_are_refused_by_to_zarr(lazy_spec, tmp_path):
    x = lazy.from_array(records(), 3, spec=lazy_spec())
    np.testing.assert_array_equal(np.asarray(torchcubed.persist(x[1:])), records()[1:], strict=True)
    with pytest.raises(TypeError, match="each field"):
        lazy.to_zarr(x, tmp_path / "records.zarr")
    assert not (tmp_path / "records.zarr").exists()
