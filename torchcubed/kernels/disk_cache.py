"""Compiled kernels on disk. Each is one zip file, whose checksums reveal damage.

The cache is disposable: whatever goes wrong here means only that a kernel is built again.
"""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import warnings
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from torchcubed.devices.registry import driver
from torchcubed.kernels.cache_files import (
    DESCRIPTION,
    directory,
    is_private,
    replacing,
    write_archive,
)
from torchcubed.kernels.compiler import Build
from torchcubed.kernels.program import Program
from torchcubed.kernels.signature import Signature

MAX_BYTES = 512 << 20
_EAGER_SECONDS = "eager-seconds"


def key_of(program: Program, device: torch.device) -> str:
    return _digest(_environment(device), program.text())


def find(key: str) -> Iterator[Build]:
    """The intact builds of a program."""
    folder = directory() / key
    if not (os.path.isdir(folder) and is_private(folder.parent) and is_private(folder)):
        return
    for path in sorted(folder.glob("*.zip")):
        try:
            with zipfile.ZipFile(path) as archive:
                files = {name: archive.read(name) for name in archive.namelist()}
            stored_key, signature, source, libraries = json.loads(files[DESCRIPTION])
            found = Build(Signature(*signature), source, {name: files[name] for name in libraries})
        except Exception:  # damage can surface as almost any error
            continue
        if stored_key == key:
            with contextlib.suppress(OSError):
                os.utime(path)
            yield found


def store(key: str, build: Build) -> None:
    with _writing():
        description = describe(key, build, list(build.libraries))
        write_archive(archive_path(key, build.signature), description, build.libraries)
        evict()


def describe(key: str, build: Build, libraries: list[str]) -> str:
    return json.dumps([key, build.signature, build.source, libraries])


def archive_path(key: str, signature: Signature) -> Path:
    return make_folder(key) / f"{_digest(json.dumps(signature))}.zip"


def eager_seconds(key: str) -> float:
    """How long a program has run eagerly, in any process, since its kernel was last ordered."""
    try:
        return float((directory() / key / _EAGER_SECONDS).read_text())
    except (OSError, ValueError):
        return 0


def set_eager_seconds(key: str, seconds: float) -> None:
    with contextlib.suppress(OSError), replacing(make_folder(key) / _EAGER_SECONDS) as file:
        file.write(str(seconds).encode())


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        warnings.warn(
            f"torchcubed cannot keep kernels in {directory()} ({error.strerror}), so each process "
            "compiles its own. Set TORCHCUBED_CACHE_DIR to a directory that only you can write to.",
            stacklevel=1,
        )


@contextlib.contextmanager
def building(key: str) -> Iterator[None]:
    """Make other processes wait for this one's build rather than repeat it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(make_folder(key) / "lock", timeout=300))
        yield


@contextlib.contextmanager
def keeping_binaries(device: torch.device) -> Iterator[None]:
    """Have Triton keep what it builds here, unless the user has given it a directory."""
    name = "TRITON_CACHE_DIR"
    before = os.environ.get(name)
    with contextlib.ExitStack() as undo:
        # Inductor sets the variable itself, to a directory that does not outlive a reboot.
        if device.type != "cpu" and (before is None or "torchinductor_" in before):
            with contextlib.suppress(OSError):  # storing the kernel will warn of it
                os.environ[name] = str(make_folder("kernel-binaries"))
                undo.callback(os.environ.update, {name: before} if before else {})
                undo.callback(os.environ.pop, name, None)
        yield


def make_folder(key: str) -> Path:
    root = directory()
    for folder in (root, root / key):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not is_private(folder):
            raise PermissionError(0, "other users can write to it", str(folder))
    return root / key


def evict() -> None:
    """Remove the programs that were used longest ago."""
    programs = []
    for folder in directory().glob("kernel-*"):
        with contextlib.suppress(OSError):
            files = {path: path.stat() for path in folder.rglob("*")}
            used = max((status.st_mtime for status in files.values()), default=0)
            programs.append((used, sum(s.st_size for s in files.values()), folder))
    total = sum(size for _, size, _ in programs)
    for _, size, folder in sorted(programs):
        if total <= MAX_BYTES:
            break
        total -= size
        shutil.rmtree(folder, ignore_errors=True)


@cache
def _environment(device: torch.device) -> str:
    package = Path(__file__).parent.parent
    sources = sorted(
        [*package.glob("kernels/**/*.py"), *package.glob("devices/torch_internals/*.py")]
    )
    return _digest(
        f"{torch.__version__} {torch.version.git_version} {sys.version_info[:2]} {device}",
        driver(device.type).hardware(device),
        torch.backends.cpu.get_cpu_capability(),  # which ATEN_CPU_CAPABILITY can lower
        *(path.read_text(encoding="utf-8") for path in sources),
    )


def _digest(*parts: str) -> str:
    return "kernel-" + hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]
