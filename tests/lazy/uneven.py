"""A fixture that gives a test's inputs uneven chunks. `-p tests.lazy.uneven` applies it to all."""

import sys

import cubed
import numpy as np
import pytest

from torchcubed.lazy.build import chunk_shape, reblocked
from torchcubed.plan.options import options_of


def ragged(x, rng):
    """The same longest chunk along each axis, at a random place among shorter ones."""
    if type(x).__name__ != "LazyArray" or not options_of(x.spec) or not x.size:
        return x
    cuts = []
    for length, longest in zip(x.shape, chunk_shape(x), strict=True):
        lengths = [longest]
        while left := length - sum(lengths):
            lengths.append(min(left, int(rng.integers(-(-longest // 3), longest + 1))))
        cuts.append(tuple(rng.permutation(lengths).tolist()))
    return reblocked(x, cuts)


@pytest.fixture(autouse=True)
def uneven_inputs(monkeypatch):
    make_inputs_uneven(monkeypatch)


def make_inputs_uneven(monkeypatch):
    rng = np.random.default_rng(0)
    makers = [(cubed, name) for name in ("asarray", "from_array", "from_zarr")]
    if manager := sys.modules.get("torchcubed.hooks.xarray.manager"):
        makers.append((manager.Manager, "from_array"))
    for owner, name in makers:
        make = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, _make=make, **k: ragged(_make(*a, **k), rng))
