"""Importing torchcubed changes nothing for objects in memory, on Dask or on a plain Spec."""

import inspect
import pickle
import warnings

import cubed
import numpy as np
import pytest
import xarray as xr

import torchcubed
from tests.support import run_python
from tests.xarray_suite import run

OBSERVING = """
    import inspect, os, sys, tempfile, warnings
    import cubed, cubed_xarray, dask.array, flox, numpy as np, torch, xarray as xr, zarr

    def sources():
        functions = [xr.open_dataset, xr.map_blocks, xr.Dataset.chunk, xr.Variable.quantile]
        functions += [xr.core.duck_array_ops.where, flox.groupby_reduce, zarr.Array.__getitem__]
        functions += [cubed.from_array, cubed.to_zarr, cubed.array_api.mean]
        views = inspect.getsourcelines, inspect.getsourcefile, inspect.signature, inspect.getdoc
        return [[view(function) for view in views] for function in functions]

    def warned():
        ds = xr.Dataset({"a": (("x", "y"), np.ones((4, 2)))}, {"x": np.arange(4.0)})
        with warnings.catch_warnings(record=True) as caught, tempfile.TemporaryDirectory() as tmp:
            warnings.simplefilter("always")
            for deprecated in (
                lambda: ds.a.variable.quantile(0.5, interpolation="linear"),
                lambda: ds.chunk(None),
                lambda: ds.a.chunk((2, 1)),
                lambda: ds.a.variable.chunk(None),
            ):
                try:
                    deprecated()
                except (TypeError, ValueError) as error:  # a later xarray refuses it instead
                    warnings.warn(repr(error))
            ds.polyfit("y", 5)
            ds.chunk(x=2).to_zarr(tmp, encoding={"a": {"dtype": "int16"}})
            xr.open_dataset(tmp, engine="zarr", chunks={"x": 1})
            plain = cubed.ones(4, chunks=2, spec=cubed.Spec(tmp, allowed_mem="100MB"))
            cubed.to_zarr(plain, zarr.create_array(tmp + "/a.zarr", shape=4, shards=(4,),
                                                   chunks=(1,), dtype="f8"))
        return [(each.category, each.filename, each.lineno, str(each.message)) for each in caught]

    def observe():
        return {"sources": sources(), "warnings": warned(), "filters": list(warnings.filters)}

    warned()  # which imports what it needs
    before = observe()
    import torchcubed
    after = observe()
    assert sum(file == "<string>" for _, file, *_ in before["warnings"]) >= 5, before["warnings"]
    for name in before:
        changed = [each for each in before[name] + after[name]
                   if each not in before[name] or each not in after[name]]
        assert not changed, (name, changed)
"""


def test_sources_warnings_and_filters_are_as_they_were():
    run_python(OBSERVING)


@pytest.mark.parametrize("shuffle", [np.random.shuffle, np.random.default_rng(0).shuffle])
def test_shuffling_an_array_is_refused_whatever_the_filters(shuffle):
    rows = np.arange(12).reshape(6, 2)
    x = torchcubed.asarray(rows.copy())
    with warnings.catch_warnings(action="ignore"), pytest.raises(UserWarning, match="shuffling"):
        shuffle(x)
    np.testing.assert_array_equal(np.asarray(x), rows)


def test_xarrays_warnings_about_our_arrays_name_the_users_line_too(make_spec, tmp_path):
    ds = xr.Dataset({"a": ("x", np.ones(4))})
    ds.to_zarr(path := tmp_path / "a", encoding={"a": {"chunks": 2}}, consolidated=False)
    options = {
        "chunks": {"x": 1},
        "consolidated": False,
        "from_array_kwargs": {"spec": make_spec()},
    }
    with pytest.warns(UserWarning, match="separate the stored chunks") as caught:
        chunked, line = xr.open_zarr(path, **options), inspect.currentframe().f_lineno
    assert isinstance(chunked.a.data, cubed.Array)
    assert {(each.filename, each.lineno) for each in caught} == {(__file__, line)}


def test_xarrays_functions_that_warn_can_go_to_workers_without_torchcubed():
    pickled = pickle.dumps(xr.core.variable.warnings)
    assert b"torchcubed" not in pickled and pickle.loads(pickled) is warnings


@pytest.mark.parametrize(
    ("plain", "imported", "status"),
    [
        ({"a": ["call passed"]}, {"a": ["call passed"]}, 0),
        ({"a": ["call passed"]}, {"a": ["call failed"]}, 1),
        ({"a": ["call passed"]}, {"a": ["UserWarning from hook.py", "call passed"]}, 1),
        ({"a": ["call passed"], "b": ["call passed"]}, {"a": ["call passed"]}, 1),
        ({"a": ["collection failed"]}, {"a": ["collection failed"]}, 1),
    ],
)
def test_xarrays_own_tests_must_run_and_end_alike(plain, imported, status):
    assert run.compare(plain, imported) == status
