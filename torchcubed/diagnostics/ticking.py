"""Calling a function at intervals, while the caller's own thread may be busy with a long task."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def every(seconds: float, function: Callable[[], None]) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            function()

    thread = threading.Thread(target=repeat, name="torchcubed-report", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
