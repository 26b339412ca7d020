"""Ignoring the warnings of one call, whatever other threads do.

`warnings.catch_warnings` swaps the filters of the whole process. If two threads overlap in it, the
last to leave restores the other's filters, and every warning stays silenced.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# A context, unlike a thread's own state, follows a call onto zarr's event loop.
_IN_FORCE: ContextVar[tuple[object, ...]] = ContextVar("ignoring_warnings", default=())


class _InThisContext:
    """Takes the place of a filter's pattern, and matches only inside the call that made it."""

    def match(self, message: str) -> bool:
        return self in _IN_FORCE.get()


@contextmanager
def ignoring_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    pattern = _InThisContext()
    filters: Any = warnings.filters
    token = _IN_FORCE.set((*_IN_FORCE.get(), pattern))
    filters.insert(0, entry := ("ignore", pattern, category, None, 0))
    try:
        yield
    finally:
        _IN_FORCE.reset(token)
        if entry in filters:
            filters.remove(entry)
