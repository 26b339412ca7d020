"""A kernel's file in the cache. The builder uses this too, so it imports nothing that is slow."""

import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

DESCRIPTION = "kernel.json"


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
