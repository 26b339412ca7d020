"""Every place where torchcubed changes Cubed. None has any effect on a plain Spec.

Each replacement takes the function that it replaces as its first argument.
"""

import importlib
import importlib.util
from types import ModuleType

import zarr
from cubed.core import array as core_array
from cubed.core import groupby, ops
from cubed.runtime.utils import asyncio_run
from cubed.spec import Spec, spec_from_config

from torchcubed.compat.loading import zarr_indexer
from torchcubed.hooks import flox  # noqa: F401 (importing it declares its hooks)
from torchcubed.hooks.cubed import (
    arrays,
    eager,
    mends,
    namespace,
    plans,
    processes,
    routing,
    specs,
    targets,
)
from torchcubed.hooks.cubed.namespace import TaskNamespace
from torchcubed.hooks.replacing import replace_function, replace_method, when_imported
from torchcubed.runtime import event_loops
from torchcubed.runtime.task import direct_reads


def install() -> None:
    if isinstance(ops.nxp, TaskNamespace):
        return
    replace_method(Spec, "__init__", specs.init)
    replace_method(Spec, "__eq__", specs.equals)
    replace_method(Spec, "__repr__", specs.describe)
    for name, option in specs.PROPERTIES.items():
        setattr(Spec, name, option)
    replace_function(core_array.check_array_specs, specs.common_spec)
    replace_function(spec_from_config, specs.from_config)
    replace_function(asyncio_run, event_loops.asyncio_run)
    replace_function(ops._create_zarr_indexer, zarr_indexer)
    processes.install()

    arrays.install()

    plans.install()
    replace_method(zarr.Array, "__getitem__", direct_reads.getitem)

    replace_function(groupby.groupby_reduction, mends.groupby_reduction)

    namespace.install()
    routing.install()  # late, as it looks at the frame of its caller
    targets.install()
    eager.install()
    # cubed-xarray's manager imports xarray, and must not be hooked before it is defined.
    for library in ("xarray", "cubed_xarray"):
        when_imported(library, _hook_xarray)


def _hook_xarray(_: ModuleType) -> None:
    if importlib.util.find_spec("cubed_xarray"):  # without it, xarray refuses Cubed's arrays
        importlib.import_module("torchcubed.hooks.xarray")
