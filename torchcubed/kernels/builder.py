"""The process that builds CPU kernels while its parent's tasks go on eagerly.

It ends with its parent, which may be a script of a few seconds. So a kernel is built in two stages,
Inductor's source and then the C++ compiler's library, and each stage is kept in the cache for the
next builder. Only the first imports torch.
"""

import gc
import json
import os
import pickle
import queue
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from torchcubed.kernels.cache_files import replacing, write_archive

_IDLE_SECONDS = 20


class Order(NamedTuple):
    archive: Path  # where the kernel goes. Its source, or why it failed, goes beside it
    key: str
    recipe: bytes  # a pickle, which needs torch

    def is_settled(self) -> bool:
        return self.archive.exists() or self.archive.with_suffix(".failed").exists()


def serve(parent: int, lock_path: str) -> None:
    """Build what arrives on standard input. Its end means that the parent has no more work."""
    import fcntl

    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    # Worker processes that share a cache need only one builder among them.
    with suppress(BlockingIOError), open(lock_path, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        gc.disable()  # which saves a tenth of the time to import the compiler
        _build_all()
    os._exit(0)


def _build_all() -> None:
    orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError):
            while True:
                orders.put(pickle.load(sys.stdin.buffer))
        orders.put(None)

    threading.Thread(target=listen, daemon=True).start()
    with suppress(queue.Empty):
        while (order := orders.get(timeout=_IDLE_SECONDS)) is not None:
            if not order.is_settled():
                with _failing(order):
                    if not order.archive.with_suffix(".source").exists():
                        _generate(order)
                    _compile(order)


def _generate(order: Order) -> None:
    from torchcubed.devices.torch_internals.inductor import cpp_command
    from torchcubed.kernels import compiler, disk_cache, inductor_module

    build = compiler.generate_from(pickle.loads(order.recipe))
    kernels = {name: code for name, (_, code) in inductor_module.cpp_kernels(build.source).items()}
    description = disk_cache.describe(order.key, build, list(kernels))
    with replacing(order.archive.with_suffix(".source")) as file:
        file.write(json.dumps([description, cpp_command("kernel"), kernels]).encode())
    gc.enable()


def _compile(order: Order) -> None:
    source = order.archive.with_suffix(".source")
    try:
        description, command, kernels = json.loads(source.read_bytes())
        libraries = {}
        for name, code in kernels.items():
            # In the cache, which clears out whatever a killed builder leaves behind.
            with tempfile.TemporaryDirectory(dir=source.parent) as folder:
                Path(folder, "kernel.cpp").write_text(code)
                scratch = os.environ | {"TMPDIR": folder}
                done = subprocess.run(
                    shlex.split(command), cwd=folder, env=scratch, capture_output=True, text=True
                )
                if done.returncode:
                    raise RuntimeError(f"the C++ compiler failed: {done.stderr[-500:]}")
                libraries[name] = Path(folder, "kernel.so").read_bytes()
        write_archive(order.archive, description, libraries)
    finally:
        source.unlink(missing_ok=True)


@contextmanager
def _failing(order: Order) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        summary = (str(error).strip() or "no message").splitlines()[0]
        with replacing(order.archive.with_suffix(".failed")) as file:
            file.write(f"{type(error).__name__}: {summary}".encode())


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.05)
    os.killpg(0, signal.SIGKILL)  # the C++ compiler too
