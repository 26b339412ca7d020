"""NumPy's and torch's calls on an Array. Importing these modules gives Array their methods."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torchcubed.array_api.array import PASSING_FOR_NUMPY, Array
from torchcubed.array_api.interop import functions as functions
from torchcubed.array_api.interop import groups, torch_calls
from torchcubed.array_api.interop import methods as methods
from torchcubed.array_api.interop import ufunc_calls as ufunc_calls


@contextmanager
def users_code() -> Iterator[None]:
    """The context for a chunk function that is not Cubed's own, and may call other libraries."""
    groups.serve_flox()
    _refuse_shuffling()
    token = PASSING_FOR_NUMPY.set(True)
    try:
        with torch_calls.modules_taking_tensors():
            yield
    finally:
        PASSING_FOR_NUMPY.reset(token)


class _ArrayName(str):
    """`Array.__name__`, which tells NumPy's warnings apart from those about Dask's or zarr's."""

    def __format__(self, specification: str) -> str:
        return format("torchcubed." + self, specification)


def _refuse_shuffling() -> None:
    """NumPy shuffles a foreign array by swapping views, which loses rows. It only warns."""
    message = "you are shuffling a 'torchcubed.Array' object"
    first = warnings.filters[0][1] if warnings.filters else None
    if first is None or first.pattern != message:
        warnings.filterwarnings("error", message)


Array.__name__ = _ArrayName(Array.__name__)
_refuse_shuffling()
