"""Importing a supported Cubed, whichever of the two packages the user imports first."""

import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

BACKEND_VARIABLE = "CUBED_BACKEND_ARRAY_API_MODULE"
_SUPPORTED = ((0, 27), (0, 28))
_BACKEND_MODULE = "cubed.backend_array_api"
_NEEDED = (
    "cubed.core.ops",
    "cubed.core.groupby",
    "cubed.core.indexing",
    "cubed.array_api",
    "cubed.storage.virtual",
)


def is_default_backend() -> bool:
    return os.environ.get(BACKEND_VARIABLE) == "torchcubed"


def import_cubed() -> None:
    _check_version()
    real = sys.modules.get(_BACKEND_MODULE)
    if not is_default_backend() or hasattr(real, "namespace"):
        _import_needed()
        return
    # Cubed's backend module imports torchcubed, which needs the rest of Cubed, which needs that
    # module. Plans are built with NumPy anyway, so the rest gets a twin that was set up for NumPy.
    del os.environ[BACKEND_VARIABLE]
    try:
        sys.modules.pop(_BACKEND_MODULE, None)
        importlib.import_module("cubed")
        if _BACKEND_MODULE not in sys.modules:
            spec = importlib.util.find_spec(_BACKEND_MODULE)
            assert spec and spec.loader
            sys.modules[_BACKEND_MODULE] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[_BACKEND_MODULE])
        _import_needed()
        _lend_public_names(sys.modules["cubed"])
    finally:
        os.environ[BACKEND_VARIABLE] = "torchcubed"
        sys.modules.pop(_BACKEND_MODULE, None)
    sys.modules[_BACKEND_MODULE] = real or importlib.import_module(_BACKEND_MODULE)


def zarr_indexer(original: Callable[..., Any], selection: Any, shape: Any, chunks: Any) -> Any:
    """Cubed 0.28 allows zarr 3.1, but slices arrays with a class that came in zarr 3.2."""
    grids: Any = importlib.import_module("zarr.core.chunk_grids")
    if hasattr(grids.ChunkGrid, "from_sizes"):
        return original(selection, shape, chunks)
    if any(isinstance(each, tuple | list) for each in chunks):
        raise ValueError("Irregular chunks need zarr 3.2 or later: pip install 'zarr>=3.2'")
    indexer = importlib.import_module("zarr.core.indexing").OrthogonalIndexer
    return indexer(selection, shape, grids.RegularChunkGrid(chunk_shape=chunks))


def _import_needed() -> None:
    for name in _NEEDED:
        importlib.import_module(name)


def _lend_public_names(cubed: ModuleType) -> None:
    """Give a Cubed that is still being imported the names that it will have."""
    if hasattr(cubed, "__all__"):
        return
    assert cubed.__spec__ and cubed.__spec__.loader
    finished = importlib.util.module_from_spec(cubed.__spec__)
    cubed.__spec__.loader.exec_module(finished)
    for name in ("__all__", *finished.__all__):
        submodule = sys.modules.get(f"cubed.{name}")
        vars(cubed).setdefault(name, getattr(finished, name, submodule))


def _check_version() -> None:
    version = getattr(sys.modules.get("cubed"), "__version__", None)
    version = version or importlib.metadata.version("cubed")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) not in _SUPPORTED:
        raise ImportError(
            f"torchcubed supports Cubed 0.27 and 0.28, and this is Cubed {version}. "
            "Install one of those: pip install 'cubed>=0.27,<0.29'"
        )
