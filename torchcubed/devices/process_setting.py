"""A library's setting for the whole process, changed for as long as any thread needs that."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class ProcessSetting:
    def __init__(self, change: Callable[..., None]) -> None:
        """`change` takes an `ExitStack`, on which it leaves the way to undo what it does."""
        self._change = change
        self._undo = ExitStack()
        self._holders = 0
        self._new_lock()
        if hasattr(os, "register_at_fork"):  # the thread that has the lock is not in the child
            os.register_at_fork(after_in_child=self._new_lock)

    @contextmanager
    def held(self, *arguments: Any) -> Iterator[None]:
        """The first holder's `arguments` go to `change`."""
        with self._lock:
            if not self._holders:
                self._change(self._undo, *arguments)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()

    def _new_lock(self) -> None:
        self._lock = threading.Lock()
