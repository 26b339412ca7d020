"""The changes to xarray and cubed-xarray. None has any effect on Dask's arrays or on a plain Spec.

This package is imported once xarray has been, or by a worker that unpickles one of its functions.
It alone may import xarray. Each module declares its targets with `hooks.declaring.hook`.
"""

import importlib
import pkgutil

import xarray  # noqa: F401

from torchcubed.hooks.declaring import report_problem

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    try:
        importlib.import_module(_module.name)
    except ImportError as error:
        report_problem(f"{_module.name}: {error}")
