"""Running a library's call in memory, on Dask and on torchcubed, and comparing the three.

A call is a function of `c`, which chunks its inputs: `lambda c: xrft.fft(c(FIELD), dim="x")`.
"""

import tempfile
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import cubed
import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.callbacks import Callback

import torchcubed
from tests.libraries.samples import CHUNKS

WAYS = ("spec", "option")


class Chunker:
    """Copies an xarray object, and chunks it unless it is to stay in memory."""

    def __init__(self, options):
        self.options, self.in_memory = options, options is None

    def __call__(self, held, **chunks):
        held = held.copy(deep=True)
        if self.in_memory:
            return held
        chunks = {dim: (CHUNKS | chunks).get(dim, -1) for dim in held.dims}
        bare = held.drop_vars([name for name in held.coords if name not in held.xindexes])
        return bare.chunk(chunks, **self.options).assign_coords(held.coords)


class Computations(cubed.Callback):
    """Counts those of torchcubed, and those of Dask that it asks for or that run by themselves."""

    def __init__(self):
        self.ours = self.dasks = 0
        self._on_dask = Callback(start=self._on_dasks_start)

    def on_compute_start(self, event):
        self.ours += 1

    def _on_dasks_start(self, graph):
        self.dasks += 1

    def __enter__(self):
        self._on_dask.__enter__()
        super().__enter__()
        return self

    def __exit__(self, *error):
        super().__exit__(*error)
        self._on_dask.__exit__(*error)


class Outcome(NamedTuple):
    values: list
    lazy: list  # for each of the values, whether it was still lazy after the call
    declared: list  # and the dtype that it had then
    computes_at_call: bool
    runs_dask: bool
    reports_dask: bool


def parts_of(result):
    if isinstance(result, dict | xr.Dataset):
        result = [result[name] for name in sorted(result.keys(), key=str)]
    if isinstance(result, list | tuple):
        return [part for each in result for part in parts_of(each)]
    return [result]


def is_lazy(part):
    data = part.data if isinstance(part, xr.DataArray) else part
    return dask.is_dask_collection(getattr(data, "magnitude", data))


def dtypes_of(parts):
    return [str(getattr(part, "dtype", None)) for part in parts]


def run(call, way):
    with ExitStack() as stack:
        options = None if way == "memory" else {}
        if way == "spec":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            spec = cubed.Spec(folder, array_namespace=torchcubed)
            options = {"from_array_kwargs": {"spec": spec}}
        if way == "option":
            stack.enter_context(xr.set_options(chunk_manager="torchcubed"))
        with Computations() as at_call:
            parts = parts_of(call(Chunker(options)))
        lazy, declared = list(map(is_lazy, parts)), dtypes_of(parts)
        with Computations() as later, torchcubed.Report() as report:
            values = [part.compute() if hasattr(part, "compute") else part for part in parts]
    assert not any(map(is_lazy, values))
    reports_dask = any(each.function == "dask" for each in report.fallbacks)
    return Outcome(
        values, lazy, declared, at_call.ours + at_call.dasks > 0, later.dasks > 0, reports_dask
    )


def assert_same(found, expected):
    if isinstance(expected, pd.DataFrame):
        found, expected = (each.to_numpy(float) for each in (found, expected))
    if isinstance(expected, xr.DataArray):
        found = found.transpose(*expected.dims)
        assert found.attrs.get("units") == expected.attrs.get("units")
        for name in expected.xindexes:
            assert_same(found[name].values, expected[name].values)
        found, expected = found.data, expected.data
    if hasattr(expected, "magnitude"):
        assert found.units == expected.units
        found, expected = found.magnitude, expected.magnitude
    found, expected = (
        np.asarray(x.todense() if hasattr(x, "todense") else x) for x in (found, expected)
    )
    assert found.shape == expected.shape
    if expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(found, expected)
        return
    assert np.isfinite(expected).any(), "a result of nothing but NaN would prove little"
    scale = np.abs(expected[np.isfinite(expected)]).max()
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6 * scale)


def assert_right(outcome, memory):
    for found, expected in zip(outcome.values, memory.values, strict=True):
        assert_same(found, expected)


@cache
def references(call):
    memory, on_dask = run(call, "memory"), run(call, "dask")
    assert_right(on_dask, memory)
    return memory, on_dask


class NotLazy(AssertionError):
    pass


class Unreported(AssertionError):
    pass


def comparison_of(calls, **shortfalls):
    """The test of these calls. A shortfall is an error and its reason, never a wrong value."""
    marks = {
        name: pytest.mark.xfail(reason=reason, raises=error)
        for name, (error, reason) in shortfalls.items()
    }

    @pytest.mark.parametrize("way", WAYS)
    @pytest.mark.parametrize("name", [pytest.param(n, marks=marks.get(n, ())) for n in calls])
    def test(name, way, record_property):
        memory, on_dask = references(calls[name])
        is_lazy_on_dask = not on_dask.computes_at_call and any(on_dask.lazy)
        record_property("lazy on Dask", is_lazy_on_dask)
        ours = run(calls[name], way)
        record_property("use Dask", ours.runs_dask)
        assert_right(ours, memory)
        # A Dask array may declare one dtype and compute another.
        for found, *dasks in zip(
            dtypes_of(ours.values), on_dask.declared, dtypes_of(on_dask.values), strict=True
        ):
            assert found in dasks
        if ours.computes_at_call and not on_dask.computes_at_call:
            raise NotLazy("it computed at the call, and Dask did not")
        if any(dasks and not own for own, dasks in zip(ours.lazy, on_dask.lazy, strict=True)):
            raise NotLazy("a result is in memory, and Dask's is lazy")
        record_property("lazy here", is_lazy_on_dask)
        if ours.reports_dask != ours.runs_dask:
            raise Unreported("the report does not say whether Dask ran")

    return test
