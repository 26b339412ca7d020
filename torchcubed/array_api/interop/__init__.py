"""NumPy's and torch's calls on an Array. Importing these modules gives Array their methods."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torchcubed.array_api.array import PASSING_FOR_NUMPY, Array
from torchcubed.array_api.interop import functions as functions
from torchcubed.array_api.interop import methods as methods
from torchcubed.array_api.interop import torch_calls
from torchcubed.array_api.interop import ufunc_calls as ufunc_calls


@contextmanager
def users_code() -> Iterator[None]:
    """The context for a chunk function that is not Cubed's own, and may call other libraries."""
    token = PASSING_FOR_NUMPY.set(True)
    try:
        with torch_calls.modules_taking_tensors():
            yield
    finally:
        PASSING_FOR_NUMPY.reset(token)


class _ArrayName(str):
    """`Array.__name__`. NumPy shuffles a foreign array by swapping views, which loses rows.

    It only warns, with the name of the array's class. Formatting that name makes the warning an
    error, so a program that never shuffles an Array keeps its filters of warnings as they were.
    """

    def __format__(self, specification: str) -> str:
        name = "torchcubed." + self  # which is not Dask's Array or zarr's
        if not warnings.filters or getattr(warnings.filters[0][1], "pattern", "") != _SHUFFLING:
            warnings.filterwarnings("error", _SHUFFLING)
        return format(name, specification)


_SHUFFLING = "you are shuffling a 'torchcubed.Array' object"
Array.__name__ = _ArrayName(Array.__name__)
