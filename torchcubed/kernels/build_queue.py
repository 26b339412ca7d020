"""Handing kernels to the builder, a child process that starts on demand and ends with this one."""

import atexit
import hashlib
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
from torchcubed.kernels.cache_files import directory, is_private, replacing

# An empty package stands in for torchcubed, whose own import would load Cubed and Zarr.
_START = """
import sys, types
package, parent, lock, *sys.path[:] = sys.argv[1:]
sys.modules["triton"] = None  # which Inductor would import, though the CPU needs none
sys.modules["torchcubed"] = types.ModuleType("torchcubed")
sys.modules["torchcubed"].__path__ = [package]
from torchcubed.kernels.builder import serve
serve(int(parent), lock)
"""
# A builder that finds another at work on the same cache leaves at once.
_SECONDS_BETWEEN_STARTS = 5
# At exit the builder may go on for this share of the time that this process took, and so a script
# that is run again and again gets its kernels though none of its runs takes twice as long.
_GRACE, _LONGEST_GRACE = 0.6, 10
_BORN = time.monotonic() - time.process_time()

_lock = threading.Lock()
_builder: subprocess.Popen[bytes] | None = None
_sent: dict[Path, Order] = {}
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
            _sent[order.archive] = order
            assert _builder.stdin is not None
            with suppress(BrokenPipeError):  # it has just left, and the next will be asked
                _builder.stdin.write(pickle.dumps(order))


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
        sent = list(_sent.values())
        finish(min(_GRACE * age, _LONGEST_GRACE))
        if unfinished := [order for order in sent if not order.is_settled()]:
            with suppress(OSError), replacing(directory() / _command_name()) as file:
                pickle.dump(unfinished, file)


def resume() -> None:
    """Order again what this very command left unfinished, so that it is built during the imports.

    A short script gives the builder less time than the builder's own imports take.
    """
    # The cache is disposable, and a damaged pickle can raise almost any error.
    with suppress(Exception):
        if (path := directory() / _command_name()).exists() and is_private(path.parent):
            unfinished = path.read_bytes()
            path.unlink()
            for order in pickle.loads(unfinished):
                place(order)


def _command_name() -> str:
    """A digest of this command. It changes with anything that could have set `compile=False`."""
    settings = sorted(each for each in os.environ.items() if each[0].startswith("CUBED_"))
    edited = os.path.isfile(sys.argv[0]) and os.path.getmtime(sys.argv[0])
    command = repr((sys.executable, sys.orig_argv, settings, edited))
    return f"unfinished-{hashlib.sha256(command.encode()).hexdigest()[:32]}"


def _forget() -> None:
    global _builder, _lock
    if _builder is not None and _builder.stdin is not None:
        _builder.stdin.close()
        _builder.returncode = 0  # it is the parent's to wait for
    _builder, _lock = None, threading.Lock()
    _sent.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
