"""The changes to xarray and cubed-xarray. None has any effect on Dask's arrays or on a plain Spec.

The modules of this package are imported once xarray has been, so they alone may import it. Each
declares its targets with `hooks.declaring.hook`.
"""

import importlib
import pkgutil
from typing import Any

from torchcubed.hooks.declaring import report_problem
from torchcubed.hooks.replacing import when_imported


def install() -> None:
    when_imported("xarray", _import_hooks)
    # Otherwise its chunk manager would import xarray, and be hooked before it is defined.
    when_imported("cubed_xarray", _import_xarray)


def _import_xarray(_: Any) -> None:
    importlib.import_module("xarray")


def _import_hooks(_: Any) -> None:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        try:
            importlib.import_module(module.name)
        except ImportError as error:
            report_problem(f"{module.name} {error}")
