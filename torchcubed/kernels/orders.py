"""Handing kernels to the builder, a child process that starts on demand and ends with this one."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import cloudpickle

from torchcubed.kernels.builder import Order
from torchcubed.kernels.compiler import Recipe

# An empty package stands in for torchcubed, whose own import would load Cubed and Zarr.
_START = """
import sys, types
package, parent, lock, *sys.path[:] = sys.argv[1:]
sys.modules["torchcubed"] = types.ModuleType("torchcubed")
sys.modules["torchcubed"].__path__ = [package]
from torchcubed.kernels.builder import serve
serve(int(parent), lock)
"""
# A builder that finds another at work on the same cache leaves at once.
_SECONDS_BETWEEN_STARTS = 5
# At exit the builder may go on for this share of the time that this process took, and so a script
# that is run again and again gets its kernels though none of its runs takes twice as long.
_GRACE, _LONGEST_GRACE = 0.75, 10
_BORN = time.monotonic() - time.process_time()

_lock = threading.Lock()
_builder: subprocess.Popen[bytes] | None = None
_sent: set[Path] = set()
_started = -float("inf")


def place(archive: Path, key: str, recipe: Recipe) -> None:
    """Ask for a kernel, unless the builder that is running already has been."""
    global _builder, _started
    with _lock:
        if _builder is None or _builder.poll() is not None:
            if time.monotonic() < _started + _SECONDS_BETWEEN_STARTS:
                return
            _stop()
            _builder, _started = _start(archive.parent.parent), time.monotonic()
        if archive not in _sent:
            _sent.add(archive)
            assert _builder.stdin is not None
            with suppress(BrokenPipeError):  # it has just left, and the next will be asked
                _builder.stdin.write(pickle.dumps(Order(archive, key, cloudpickle.dumps(recipe))))


def _start(cache: Path) -> subprocess.Popen[bytes]:
    arguments = [Path(__file__).parent.parent, os.getpid(), cache / "builder.lock", *sys.path]
    return subprocess.Popen(
        [sys.executable, "-c", _START, *map(str, arguments)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )


def finish(seconds: float) -> None:
    """Give the builder so long to deliver what it was asked for, and then end it."""
    with _lock:
        try:
            if _builder is not None and _builder.stdin is not None:
                _builder.stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    _builder.wait(seconds)
        finally:
            _stop()


def _stop() -> None:
    global _builder, _started
    if _builder is not None:
        if _builder.poll() is None:
            os.killpg(_builder.pid, signal.SIGKILL)
        with _builder:  # which closes its pipe and reaps it
            _builder = None
    _sent.clear()
    _started = -float("inf")


@atexit.register
def _at_exit() -> None:
    if _builder is not None:
        now = time.monotonic()
        # The builder has slowed this process since it started, by up to a third.
        age = now - _BORN - (now - _started) / 3
        finish(min(_GRACE * age, _LONGEST_GRACE))


def _forget() -> None:
    global _builder, _lock
    if _builder is not None and _builder.stdin is not None:
        _builder.stdin.close()
        _builder.returncode = 0  # it is the parent's to wait for
    _builder, _lock = None, threading.Lock()
    _sent.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
