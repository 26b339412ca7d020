"""Persisted values, which are deleted once nothing in the process that made them can read them."""

import asyncio
import atexit
import os
import shutil
import threading
import warnings
import weakref
from contextlib import suppress
from typing import Any

from cubed.storage.zarr import LazyZarrArray
from zarr.core.sync import sync

from torchcubed.compat.stores import is_local
from torchcubed.lazy.storing.targets import found_at, name_of

_held: weakref.WeakValueDictionary[str, "Lease"] = weakref.WeakValueDictionary()


class Lease:
    """The opened Zarr array holds it, and every plan that reads the values holds that array."""

    def __init__(self, target: LazyZarrArray) -> None:
        self.name = name_of(target)
        self._directory = self.name if is_local(target) else None
        self._ending = weakref.finalize(self, _delete, target, self._directory, os.getpid())
        _held[self.name] = self

    def end(self) -> None:
        self._ending()

    def keep_forever(self) -> None:
        self._ending.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of an array, such as xarray's deep ones, shares the lease.
        return _rejoin, (self.name, self._directory)


class _Borrowed(tuple[str, str | None]):
    """Stands for a lease in another process, and is the lease again when it is sent back."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _rejoin, tuple(self)


def _rejoin(name: str, directory: str | None) -> Any:
    if directory is not None and not os.path.isdir(directory):
        # Zarr would read the missing chunks as zeros.
        raise FileNotFoundError(
            f"The persisted array in {directory} is gone, or this machine can't see it. It lasts "
            "only while the process that persisted it holds it: use to_zarr to keep a result"
        )
    return _held.get(name) or _Borrowed((name, directory))


def _delete(target: LazyZarrArray, directory: str | None, owner: int) -> None:
    if os.getpid() != owner:  # a forked child
        return
    if directory is not None:
        shutil.rmtree(directory, ignore_errors=True)
        return
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        # The collector may have called from zarr's own event loop, which can't wait for itself.
        return threading.Thread(target=_delete_keys, args=(target,)).start()
    _delete_keys(target)


def _delete_keys(target: LazyZarrArray) -> None:
    try:
        if (found := found_at(target.store, target.path)) is not None:
            sync(found.store_path.delete_dir())
    except (OSError, RuntimeError) as error:  # the store, or the interpreter, is going away
        warnings.warn(f"The persisted array {name_of(target)} is left: {error}", stacklevel=1)


@atexit.register
def _end_all() -> None:
    """Runs before zarr stops its event loop, because it is registered later."""
    for lease in list(_held.values()):
        lease.end()
