"""NumPy's and torch's calls on an Array. Importing these modules gives Array their methods."""

from torchcubed.array_api.interop import functions, methods, torch_calls, ufunc_calls

__all__ = ["functions", "methods", "torch_calls", "ufunc_calls"]
