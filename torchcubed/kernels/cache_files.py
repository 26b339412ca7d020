"""The kernel cache's place and files. The builder uses this too, so it imports nothing slow."""

import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

DESCRIPTION = "kernel.json"


def directory() -> Path:
    if chosen := os.environ.get("TORCHCUBED_CACHE_DIR"):
        return Path(chosen).expanduser()
    inductor = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or "")
    # Inductor sets the variable itself, to a directory that does not outlive a reboot.
    if inductor.name and not inductor.match(f"{tempfile.gettempdir()}/torchinductor_*"):
        return inductor / "torchcubed"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "torchcubed"


def is_private(folder: Path) -> bool:
    """Kernels are code, so none is taken from a place where somebody else could have put it."""
    status = folder.stat()
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that appears at `path` in one step, once it has been written."""
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".part", delete=False) as file:
        yield file
    os.replace(file.name, path)


def write_archive(path: Path, description: str, libraries: dict[str, bytes]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in {DESCRIPTION: description.encode(), **libraries}.items():
            archive.writestr(name, content)
