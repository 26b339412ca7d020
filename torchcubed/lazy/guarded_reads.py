"""An array of another library that is read under a lock, or through a user's function."""

import operator
import threading
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

_LOCKS: WeakValueDictionary[str, Any] = WeakValueDictionary()
_REGISTERING = threading.Lock()


class _ProcessLock:
    """A lock that can be pickled. All of its copies within one process are the same lock."""

    def __init__(self, token: str) -> None:
        with _REGISTERING:
            self._token, self._lock = token, _LOCKS.setdefault(token, threading.Lock())

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: Any) -> None:
        self._lock.release()

    def __reduce__(self) -> Any:
        return _ProcessLock, (self._token,)


class GuardedArray:
    def __init__(self, array: Any, lock: Any, getitem: Callable[[Any, Any], Any] | None) -> None:
        if lock and lock is not True and not hasattr(lock, "__enter__"):
            raise TypeError(f"lock must be True, False or a lock, not {lock!r}")
        self._array, self._getitem = array, getitem or operator.getitem
        self._lock = _ProcessLock(uuid.uuid4().hex) if lock is True else lock or nullcontext()
        self.shape, self.ndim, self.dtype = array.shape, len(array.shape), array.dtype
        self.chunks = getattr(array, "chunks", None)

    def __getitem__(self, key: Any) -> np.ndarray:
        with self._lock:  # some libraries read only once their result becomes an array
            return np.asarray(self._getitem(self._array, key))
