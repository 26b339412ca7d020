"""Where Cubed's lazy arrays are stored."""

import os

from cubed.storage.zarr import LazyZarrArray


def is_local(target: LazyZarrArray) -> bool:
    return isinstance(target.store, str | os.PathLike) and "://" not in os.fspath(target.store)
