"""xarray's writes to netCDF files, as transactions: each is written aside, and then renamed."""

import errno
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xarray as xr
from cubed.spec import Spec

from torchcubed.compat.writes import inputs_of_arrays
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.dask_arrays import without_dask
from torchcubed.hooks.xarray.recognising import arrays_in, holds_ours, is_ours, spec_in
from torchcubed.hooks.xarray.writing import Delayed, File, Transaction, call_of

Original = Callable[..., Any]


@hook("xarray.backends.writers:to_netcdf", "dataset, path_or_file, mode, ...")
@hook("xarray.backends.writers:_datatree_to_netcdf", "dt, filepath, mode, ...")
def _to_netcdf(original: Original, /, *args: Any, **given: Any) -> Any:
    bound = inspect.signature(original).bind(*args, **given)
    bound.apply_defaults()
    (_, data), (_, path), *rest = bound.arguments.items()
    options = dict(rest)
    if not holds_ours(data) or options.get("multifile") or not _is_file(path):
        return original(*args, **given)
    compute, data = options.pop("compute"), without_dask(data, spec_in(data))
    return _written(spec_in(data), [_file(original, data, path, options, compute)], compute)


@hook("xarray.backends.writers:save_mfdataset", "datasets, paths, mode, format, groups, ...")
def _save_mfdataset(original: Original, datasets: Any, paths: Any, *args: Any, **given: Any) -> Any:
    datasets, paths = (
        each if hasattr(each, "__len__") else list(each) for each in (datasets, paths)
    )
    is_valid = all(isinstance(each, xr.Dataset) for each in datasets) and all(map(_is_file, paths))
    if not is_valid or not holds_ours(list(datasets)):
        return original(datasets, paths, *args, **given)
    datasets = without_dask(list(datasets), spec_in(list(datasets)))
    options = dict(zip(("mode", "format", "groups", "engine", "compute"), args, strict=False))
    options = {"mode": "w"} | options | given
    compute, groups = options.pop("compute", True), options.pop("groups", None)
    groups = [None] * len(datasets) if groups is None else groups
    if options["mode"] == "w" and len(set(paths)) < len(paths):
        raise ValueError("cannot use mode='w' when writing multiple datasets to the same path")
    if len({len(datasets), len(paths), len(groups)}) > 1:
        raise ValueError("must supply lists of the same length for datasets, paths and groups")
    files = [
        _file(_unstaged, dataset, path, options | {"group": group}, compute)
        for dataset, path, group in zip(datasets, paths, groups, strict=True)
    ]
    return _written(spec_in(list(datasets)), files, compute)


def _unstaged(dataset: xr.Dataset, path: str, compute: bool, **options: Any) -> Any:
    """xarray's own `to_netcdf`, which `multifile` leads to."""
    writer, store = xr.backends.writers.to_netcdf(dataset, path, multifile=True, **options)

    def write_and_close(**computing: Any) -> None:
        try:
            writer.sync(chunkmanager_store_kwargs=computing if holds_ours(dataset) else None)
        finally:
            store.close()

    return Delayed(write_and_close)


def _is_file(path: Any) -> bool:
    """Whether `path` can be replaced by a rename, unlike a URL, a file object or a device."""
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        return False
    path = os.path.expanduser(path)
    return os.path.isfile(path) or not os.path.exists(path)


def _file(to_netcdf: Original, data: Any, path: Any, options: dict[str, Any], now: bool) -> File:
    path = Path(os.path.expanduser(path)).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path.parent))
    if path.exists() and not os.access(path, os.W_OK):  # renaming would not ask
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    data = data if now else data.copy(deep=True)  # the caller may change it before `compute`

    def write(staged: str, computing: dict[str, Any]) -> None:
        to_netcdf(data, staged, compute=False, **options).compute(**computing)

    call = call_of(data, str(path), options["mode"], options.get("group"))
    inputs = inputs_of_arrays(list(filter(is_ours, arrays_in(data))))
    return File(path, options["mode"] != "w", write, call, inputs)


def _written(spec: Spec, files: list[File], compute: bool) -> Transaction | None:
    transaction = Transaction(spec, files=files)
    if not compute:
        return transaction
    transaction.compute()
    return None
