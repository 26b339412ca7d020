"""Direct reads for a Zarr array that reaches Cubed inside a wrapper, as xarray's do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import zarr

from torchcubed.chunks.stored import StoredArray

# Makes something once for the computation, given a key and how to make it.
Once = Callable[[Any, Callable[[], Any]], Any]
_once: ContextVar[Once | None] = ContextVar("torchcubed_direct_reads", default=None)


@contextmanager
def reading_directly(once: Once | None) -> Iterator[None]:
    token = _once.set(once)
    try:
        yield
    finally:
        _once.reset(token)


def getitem(original: Callable[..., Any], array: zarr.Array, selection: Any) -> Any:
    """`zarr.Array.__getitem__`, unchanged except inside `reading_directly`."""
    once = _once.get()
    if once is None or not _is_region(selection, array.ndim):
        return original(array, selection)
    # The array is kept too, so that no other can take its id.
    _, stored = once(("zarr", id(array)), lambda: (array, StoredArray(array)))
    bounds = [part.indices(length) for part, length in zip(selection, stored.shape, strict=True)]
    with reading_directly(None):  # some layouts come back here
        return stored.read(tuple(slice(start, max(start, stop)) for start, stop, _ in bounds))


def _is_region(selection: Any, ndim: int) -> bool:
    return (
        isinstance(selection, tuple)
        and len(selection) == ndim > 0
        and all(isinstance(part, slice) and part.step in (None, 1) for part in selection)
    )
