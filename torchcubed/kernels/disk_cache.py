"""Compiled kernels on disk. Each is one zip file, whose checksums reveal damage.

The cache is disposable: whatever goes wrong here means only that a kernel is built again.
"""

import contextlib
import hashlib
import json
import os
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from torchcubed.devices.registry import driver
from torchcubed.kernels.compiler import Build
from torchcubed.kernels.program import Program
from torchcubed.kernels.signature import Signature

MAX_BYTES = 512 << 20
_DESCRIPTION = "kernel.json"


def directory() -> Path:
    if chosen := os.environ.get("TORCHCUBED_CACHE_DIR"):
        return Path(chosen).expanduser()
    inductor = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or "")
    # Inductor sets the variable itself, to a directory that does not outlive a reboot.
    if inductor.name and not inductor.match(f"{tempfile.gettempdir()}/torchinductor_*"):
        return inductor / "torchcubed"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "torchcubed"


def key_of(program: Program, device: torch.device) -> str:
    return _digest(_environment(device), program.text())


def find(key: str) -> Iterator[Build]:
    """The intact builds of a program."""
    folder = directory() / key
    if not (os.path.isdir(folder) and _is_private(folder.parent) and _is_private(folder)):
        return
    for path in sorted(folder.glob("*.zip")):
        try:
            with zipfile.ZipFile(path) as archive:
                files = {name: archive.read(name) for name in archive.namelist()}
            stored_key, signature, source, libraries = json.loads(files[_DESCRIPTION])
            found = Build(Signature(*signature), source, {name: files[name] for name in libraries})
        except Exception:  # damage can surface as almost any error
            continue
        if stored_key == key:
            with contextlib.suppress(OSError):
                os.utime(path)
            yield found


def store(key: str, build: Build) -> None:
    description = json.dumps([key, build.signature, build.source, list(build.libraries)])
    try:
        folder = _make_folder(key)
        path = folder / f"{_digest(json.dumps(build.signature))}.zip"
        with (
            tempfile.NamedTemporaryFile(dir=folder, suffix=".part", delete=False) as file,
            zipfile.ZipFile(file, "w") as archive,
        ):
            for name, content in {_DESCRIPTION: description.encode(), **build.libraries}.items():
                archive.writestr(name, content)
        os.replace(file.name, path)
        _evict(folder.parent)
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
            stack.enter_context(FileLock(_make_folder(key) / "lock", timeout=300))
        yield


def _make_folder(key: str) -> Path:
    root = directory()
    for folder in (root, root / key):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder):
            raise PermissionError(0, "other users can write to it")
    return root / key


def _is_private(folder: Path) -> bool:
    """Kernels are code, so none is taken from a place where somebody else could have put it."""
    status = folder.stat()
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _evict(root: Path) -> None:
    """Remove the programs that were used longest ago."""
    programs = []
    for folder in root.glob("kernel-*"):
        with contextlib.suppress(OSError):
            files = {path: path.stat() for path in folder.iterdir()}
            used = max((status.st_mtime for status in files.values()), default=0)
            programs.append((used, sum(s.st_size for s in files.values()), folder, list(files)))
    total = sum(size for _, size, _, _ in programs)
    for _, size, folder, paths in sorted(programs):
        if total <= MAX_BYTES:
            break
        total -= size
        with contextlib.suppress(OSError):
            for path in paths:
                path.unlink()
            folder.rmdir()


@cache
def _environment(device: torch.device) -> str:
    package = Path(__file__).parent.parent
    sources = [*sorted(package.glob("kernels/**/*.py")), package / "devices/torch_internals.py"]
    return _digest(
        f"{torch.__version__} {torch.version.git_version} {sys.version_info[:2]} {device}",
        driver(device.type).hardware(device),
        *(path.read_text(encoding="utf-8") for path in sources),
    )


def _digest(*parts: str) -> str:
    return "kernel-" + hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]
