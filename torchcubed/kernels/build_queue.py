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

from torchcubed.kernels.builder import Order

# An empty package stands in for torchcubed, whose own import would load Cubed and Zarr.
_START = """
import os, sys, types
os.nice(10)  # it gets the idle cores, and a tenth of a busy one so that it never starves
package, parent, lock, *sys.path[:] = sys.argv[1:]
sys.modules["triton"] = None  # which Inductor would import, though the CPU needs none
sys.modules["torchcubed"] = types.ModuleType("torchcubed")
sys.modules["torchcubed"].__path__ = [package]
from torchcubed.kernels.builder import serve
serve(int(parent), lock)
"""
# A builder that finds another at work on the same cache leaves at once.
_SECONDS_BETWEEN_STARTS = 5

_lock = threading.Lock()
_builder: subprocess.Popen[bytes] | None = None
_sent: set[Path] = set()
_started = -float("inf")


def place(order: Order) -> None:
    """Ask for a kernel, unless the builder that is running already has been."""
    global _builder, _started
    with _lock:
        if _builder is None or _builder.poll() is not None:
            if time.monotonic() < _started + _SECONDS_BETWEEN_STARTS:
                return
            _stop()
            _builder, _started = _start(order.archive.parent.parent), time.monotonic()
        if order.archive not in _sent:
            _sent.add(order.archive)
            assert _builder.stdin is not None
            with suppress(BrokenPipeError):  # it has just left, and the next will be asked
                _builder.stdin.write(pickle.dumps(order))


def is_running() -> bool:
    return (builder := _builder) is not None and builder.poll() is None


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


def _stop() -> None:
    global _builder, _started
    if _builder is not None:
        with _builder:  # which closes its pipe and reaps it
            _builder = None
    _sent.clear()
    _started = -float("inf")


@atexit.register
def _at_exit() -> None:
    """End the builder, without waiting even for it to die. Its finished stages stay cached."""
    if _builder is not None and is_running():
        with suppress(OSError):
            os.killpg(_builder.pid, signal.SIGKILL)
    _forget()


def _forget() -> None:
    global _builder, _lock
    if _builder is not None and _builder.stdin is not None:
        _builder.stdin.close()
        _builder.returncode = 0  # so that this process never waits for it
    _builder, _lock = None, threading.Lock()
    _sent.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
