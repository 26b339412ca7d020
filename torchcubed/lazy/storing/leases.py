"""Persisted values, which are deleted once nothing in the process that made them can read them."""

import atexit
import os
import threading
import weakref
from typing import Any

from torchcubed.compat.internals import LazyZarrArray
from torchcubed.compat.stores import is_local
from torchcubed.lazy.storing.targets import name_of
from torchcubed.runtime.event_loops import is_loop_running
from torchcubed.runtime.task import storage

_held: weakref.WeakValueDictionary[str, "Lease"] = weakref.WeakValueDictionary()


class Lease:
    """The opened Zarr array holds it, and every plan that reads the values holds that array."""

    def __init__(self, target: LazyZarrArray) -> None:
        self.name = name_of(target)
        self._directory = self.name if is_local(target) else None
        self._ending = weakref.finalize(self, _delete, target, os.getpid())
        _held[self.name] = self

    def end(self) -> None:
        self._ending()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of an array, such as xarray's deep ones, shares the lease.
        return _rejoin, (self.name, self._directory)


class _Borrowed(tuple[str, str | None]):
    """Stands for a lease in another process, and is the lease again when it is sent back."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _rejoin, tuple(self)


def _rejoin(name: str, directory: str | None) -> Any:
    if directory is not None and not os.path.isdir(directory):
        raise FileNotFoundError(
            f"The persisted array in {directory} is gone, or this machine can't see it. It lasts "
            "only while the process that persisted it holds it: use to_zarr to keep a result"
        )
    return _held.get(name) or _Borrowed((name, directory))


def _delete(target: LazyZarrArray, owner: int) -> None:
    if os.getpid() != owner:  # a forked child
        return
    if is_loop_running() and not is_local(target):
        # The collector may have called from zarr's own event loop, which can't wait for itself.
        threading.Thread(target=storage.delete, args=(target,)).start()
    else:
        storage.delete(target)


@atexit.register
def _end_all() -> None:
    """Runs before zarr stops its event loop, because it is registered later."""
    for lease in list(_held.values()):
        lease.end()
