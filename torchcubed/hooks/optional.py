"""The hooks into libraries that may be absent, which wait until those are imported."""

import importlib
import importlib.util
from types import ModuleType

from torchcubed.hooks.replacing import when_imported
from torchcubed.lazy.lazy_array import LazyArray


def install() -> None:
    importlib.import_module("torchcubed.hooks.flox")  # which declares its hooks
    # cubed-xarray's manager imports xarray, and must not be hooked before it is defined.
    for library in ("xarray", "cubed_xarray"):
        when_imported(library, _hook_xarray)
    when_imported("dask.dataframe.dispatch", _register_with_dataframes)
    when_imported("einops", _hook_einops)


def _register_with_dataframes(dispatch: ModuleType) -> None:
    """Dask's dataframes look an array up by its true type."""
    library_of = dispatch.meta_lib_from_array
    library_of.register(LazyArray, lambda x: library_of(x._meta))


def _hook_xarray(_: ModuleType) -> None:
    if importlib.util.find_spec("cubed_xarray"):  # without it, xarray refuses Cubed's arrays
        importlib.import_module("torchcubed.hooks.xarray")


def _hook_einops(einops: ModuleType) -> None:
    """einops chooses a backend by an array's type. NumPy's calls only functions that stay lazy."""
    backend = einops._backends.NumpyBackend()
    backend.is_appropriate_type = lambda x: isinstance(x, LazyArray)
    einops._backends._loaded_backends["torchcubed"] = backend
