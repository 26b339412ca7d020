"""Runs the calls of `calls.py` on lazy arrays and in memory, and compares them."""

import functools
import re
import warnings
from typing import NamedTuple

import cubed
import numpy as np
import pandas as pd
import xarray as xr
from cubed.runtime.types import Callback
from xarray import groupers

import torchcubed
from tests.hooks.xarray.calls import CALLS

CHUNKS = {"time": 9, "y": 3}


class Line(NamedTuple):
    family: str
    code: str
    allowed: tuple[str, ...]
    uses_flox: bool = True

    def __str__(self):
        return self.code + ("" if self.uses_flox else " (no flox)")


def _lines():
    for family, text in CALLS.items():
        for line in re.split(r"\n(?! )", text.strip()):
            code, _, allowed = line.replace("\n ", "").partition("  # ")
            yield Line(family, code, tuple(allowed.split()))
            if family == "groups":
                yield Line(family, code, tuple(allowed.split()), uses_flox=False)


LINES = list(_lines())


class Computations(Callback):
    count = 0

    def on_compute_start(self, event):
        self.count += 1


def dataset():
    rng, dims, shape = np.random.default_rng(0), ("time", "y", "x"), (23, 4, 5)
    a = np.where(rng.random(shape) < 0.15, np.nan, rng.normal(size=shape)).astype("float32")
    a[:, 2, 3] = np.nan
    variables = {
        "a": (dims, a, {"units": "K"}),
        "b": (dims, rng.normal(size=shape).astype("float32")),
        "n": (dims, rng.integers(0, 9, shape, "int16")),
    }
    time = pd.date_range("2000-01-01", periods=23, freq="17D")
    coords = {"time": time, "y": [-30.0, -10.0, 10.0, 30.0], "x": [0.0, 1.0, 2.0, 4.0, 7.0]}
    return xr.Dataset(variables, coords)


def in_place(obj, change):
    change(obj := obj.copy())
    return obj


@functools.cache
def _noleap_dates():
    return xr.date_range("2000-01-01", periods=24, freq="17D", calendar="noleap", use_cftime=True)


def _noleap_edges():
    return np.stack([_noleap_dates()[:-1], _noleap_dates()[1:]], -1)


def scope(spec, code):
    """The names that the calls use: lazy with a Spec, and in memory with None."""

    def chunked(obj):
        chunks = {dim: length for dim, length in CHUNKS.items() if dim in obj.dims}
        return obj.chunk(chunks, from_array_kwargs={"spec": spec}) if spec else obj

    memory = dataset()
    ds = chunked(dataset())
    costly = {
        "months": lambda: ds.a.groupby("time.month"),
        "noleap": lambda: ds.a.assign_coords(time=_noleap_dates()[:-1]),
        "when": lambda: chunked(memory.time + memory.x.astype(int) * np.timedelta64(7, "h")),
        "bounds": lambda: chunked(xr.DataArray(_noleap_edges(), dims=["time", "side"])),
        "words": lambda: chunked(xr.DataArray(["rain", "ice", "hail", "snow"], dims="y")),
        "weights": lambda: np.cos(np.deg2rad(ds.y)),
        "regions": lambda: (memory.n[0].drop_vars("time") % 3).rename("region"),
        "mask": lambda: ds.a > 0,
    }
    names = {name: make() for name, make in costly.items() if name in code}
    names |= {name: getattr(groupers, name) for name in groupers.__all__}
    return names | {
        "np": np,
        "xr": xr,
        "ds": ds,
        "da": ds.a,
        "db": ds.b,
        "ints": ds.n,
        "loaded": memory.a,
        "points": lambda *values: xr.DataArray(list(values), dims="point"),
        "ufunc": functools.partial(xr.apply_ufunc, dask="parallelized"),
        "in_place": in_place,
        "assigned": lambda obj, key, value: in_place(obj, lambda a: a.__setitem__(key, value)),
    }


def results_of(line, names, **options):
    with xr.set_options(use_flox=line.uses_flox, **options), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(_flattened(eval(line.code, dict(names))))


def _flattened(result):
    if isinstance(result, tuple | dict):
        for each in result.values() if isinstance(result, dict) else result:
            yield from _flattened(each)
    else:
        yield result


def in_memory(line):
    """numbagg takes seconds to compile each function. `.chunk()` has no effect on values."""
    code = re.sub(r" ?\.chunk\(", ".pipe(unchunked, ", line.code)
    code = code.replace(".variable.pipe(unchunked, 3)", ".variable")
    code = code.replace('.pipe(unchunked, x=2)["two"]', '["two"]')
    names = scope(None, code) | {"unchunked": lambda obj, *args, **kwargs: obj}
    fills = bool(re.search("[bf]fill|interpolate_na", code))  # which need one of the two
    return results_of(line._replace(code=code), names, use_numbagg=False, use_bottleneck=fills)


def variables_of(result):
    if isinstance(result, xr.Dataset):
        return [each.variable for each in result.data_vars.values()]
    return [getattr(result, "variable", result)]


def check(line, spec, expected):
    names = scope(spec, line.code)
    with torchcubed.Report() as report, Computations() as building:
        results = results_of(line, names)
    if "loaded" not in line.allowed:
        assert "computes" in line.allowed or not building.count, "computed while it was built"
        for result in results:
            kinds = [getattr(each.data, "spec", None) for each in variables_of(result)]
            assert kinds and all(each == spec for each in kinds), f"not lazy: {result}"
        with report:
            results = _computed_together(results, "declared" not in line.allowed)
    assert len(results) == len(expected)
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        try:
            _assert_same(result, wanted, "declared" not in line.allowed)
        except AssertionError as error:
            error.add_note(f"in result {index}")
            raise
    if "numpy" not in line.allowed:
        assert report.fallbacks == [], report.fallbacks
        assert "numpy" not in {chunk.mode for chunk in report.chunks}


def _computed_together(results, checks_dtypes):
    copies = [each.copy(deep=False) for each in results]
    coords = [c for each in copies for c in getattr(each, "coords", {}).values()]
    variables = [v for each in (*copies, *coords) for v in variables_of(each)]
    lazies = [each for each in variables if isinstance(each.data, cubed.Array)]
    flat = xr.Dataset(
        {n: ([f"{n} {dim}" for dim in v.dims], v.data) for n, v in enumerate(lazies)}
    ).compute()
    for index, each in enumerate(lazies):
        assert not checks_dtypes or flat[index].dtype == each.dtype, "another dtype was declared"
        each.data = flat[index].data
    return copies


def _assert_same(result, wanted, checks_dtypes):
    if isinstance(wanted, pd.Series | pd.DataFrame):
        assert result.equals(wanted)
    elif not isinstance(wanted, xr.DataArray | xr.Dataset | xr.Variable):
        np.testing.assert_equal(result, wanted)
    else:
        xr.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-5)
        assert getattr(result, "name", None) == getattr(wanted, "name", None)
        for ours, its in zip(variables_of(result), variables_of(wanted), strict=True):
            assert type(ours.data) is np.ndarray
            assert not checks_dtypes or ours.dtype == its.dtype, (ours.dtype, its.dtype)
            assert ours.attrs == its.attrs, (ours.attrs, its.attrs)
