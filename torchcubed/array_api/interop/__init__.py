"""NumPy's and torch's calls on an Array. Importing these modules gives Array their methods."""

from contextlib import AbstractContextManager

from torchcubed.array_api.interop import functions as functions
from torchcubed.array_api.interop import groups, torch_calls
from torchcubed.array_api.interop import methods as methods
from torchcubed.array_api.interop import ufunc_calls as ufunc_calls


def users_code() -> AbstractContextManager[None]:
    """The context for a chunk function that is not Cubed's own, and may call other libraries."""
    groups.serve_flox()
    return torch_calls.modules_taking_tensors()
