"""Ignoring the warnings of one thread.

`warnings.catch_warnings` swaps the filters of the whole process. If two threads overlap in it, the
last to leave restores the other's filters, and every warning stays silenced.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class _OnThisThread(threading.local):
    """Takes the place of a filter's pattern, and matches only on the thread that made it."""

    # A function in C, so that no other thread can shift the filters while this one goes over them.
    match: Callable[[str], bool] = frozenset[str]().__contains__


@contextmanager
def ignoring_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    pattern, filters = _OnThisThread(), warnings.filters
    pattern.match = lambda message: True
    entry: Any = ("ignore", pattern, category, None, 0)
    filters.insert(0, entry)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del pattern.match  # another thread may have copied the filters meanwhile
        if entry in filters:
            filters.remove(entry)  # type: ignore[attr-defined]
