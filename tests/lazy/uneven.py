"""A fixture that gives a test's inputs uneven chunks. `-p tests.lazy.uneven` applies it to all."""

import sys
from functools import partial

import cubed
import numpy as np
import pytest

from torchcubed.lazy.build import chunk_shape, reblocked
from torchcubed.lazy.lazy_array import LazyArray


def ragged(x):
    """Chunks with the same longest one along each axis, at a random place among shorter ones.

    Axes that were cut alike stay so, as the variables of a Dataset must.
    """
    cuts = []
    for length, longest in zip(x.shape, chunk_shape(x), strict=True):
        rng, lengths = np.random.default_rng([length, longest]), [longest]
        while left := length - sum(lengths):
            lengths.append(min(left, int(rng.integers(-(-longest // 3), longest + 1))))
        cuts.append(tuple(rng.permutation(lengths).tolist()))
    return tuple(cuts)


def unevenly(make, *args, **options):
    x = make(*args, **options)
    return reblocked(x, ragged(x)) if type(x) is LazyArray and x.size else x


def make_inputs_uneven(monkeypatch):
    for name in ("asarray", "from_array", "from_zarr"):
        monkeypatch.setattr(cubed, name, partial(unevenly, getattr(cubed, name)))
    if module := sys.modules.get("torchcubed.hooks.xarray.manager"):
        make = module.Manager.from_array

        def from_array(manager, data, chunks, **options):
            return make(manager, data, ragged(make(manager, data, chunks, **options)))

        monkeypatch.setattr(module.Manager, "from_array", from_array)


@pytest.fixture(autouse=True)
def uneven_inputs(monkeypatch):
    make_inputs_uneven(monkeypatch)
