"""A stage of whole chunk files, laid out as their target is, which renaming puts in place.

Each chunk that the target has begins there as an empty file. A task replaces that, or deletes it
for a chunk of fill values, so one that remains shows a write that never arrived. Replacing a file
also makes ext4 send it to the disk, which therefore has it before the old chunk is gone.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from torchcubed.chunks.inventory import keys_in
from torchcubed.chunks.layout import directory_of, encoding_of, stored_lengths
from torchcubed.plan.grid import Grid, Region

_ABSENT = -1


def can_rename(target: Any, region: Region, root: str | None) -> bool:
    """Whether the region is whole chunk files, on the file system of the directory `root`."""
    directory = directory_of(target)
    if not (root and directory and encoding_of(target)):
        return False
    grid = Grid.of(stored_lengths(target), target.shape)
    ends = ((part.start, part.stop) for part in region)
    is_whole = all(np.isin(each, grid.edges_along(axis)).all() for axis, each in enumerate(ends))
    folders = filter(os.path.exists, (root, directory, directory + "c"))  # each may be a link
    return is_whole and len({os.stat(each).st_dev for each in folders}) == 1


class ChunkFiles:
    def __init__(self, folder: str, target: zarr.Array, region: Region) -> None:
        self.folder, self._target, self._region = folder, target, region
        self._sizes = Path(folder, "sizes")  # of the staged files, once all are there

    def begin(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
        for staged, place in self._paths():
            if os.path.exists(place):
                os.makedirs(os.path.dirname(staged), exist_ok=True)
                open(staged, "wb").close()

    def seal(self) -> bool:
        """Note what the tasks have left. False if they have not written every chunk."""
        sizes = np.fromiter((_size_of(staged) for staged, _ in self._paths()), "<i8")
        self._sizes.write_bytes(sizes.tobytes())
        return bool(sizes.all())

    def is_intact(self) -> bool:
        """Whether each chunk is in the stage or in its place, after a purge or a power cut too."""
        if _size_of(str(self._sizes)) != 8 * sum(1 for _ in self._paths()):
            return False
        return all(
            size in (_ABSENT, _size_of(staged if os.path.exists(staged) else place))
            for staged, place, size in self._sealed()
        )

    def move(self) -> None:
        for staged, place, size in self._sealed():
            if size == _ABSENT:
                with suppress(FileNotFoundError):
                    os.unlink(place)
            elif os.path.exists(staged):
                os.makedirs(os.path.dirname(place), exist_ok=True)
                os.replace(staged, place)

    def _paths(self) -> Iterator[tuple[str, str]]:
        directory = directory_of(self._target)
        for key in keys_in(self._target, self._region):
            yield f"{self.folder}/{key}", f"{directory}{key}"

    def _sealed(self) -> Iterator[tuple[str, str, int]]:
        sizes = np.frombuffer(self._sizes.read_bytes(), "<i8")
        return ((*paths, size) for paths, size in zip(self._paths(), sizes, strict=True))


def _size_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return _ABSENT
