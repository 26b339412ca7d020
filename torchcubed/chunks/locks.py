"""Threads that each update a part of one stored chunk take turns, so that no part is lost."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from threading import Condition

_busy: set[Hashable] = set()
_changed = Condition()


@contextlib.contextmanager
def exclusive(chunks: Iterable[Hashable]) -> Iterator[None]:
    wanted = set(chunks)
    with _changed:
        _changed.wait_for(lambda: _busy.isdisjoint(wanted))
        _busy.update(wanted)
    try:
        yield
    finally:
        with _changed:
            _busy.difference_update(wanted)
            _changed.notify_all()
