"""Chunk files: reading into memory that the caller owns, and replacing a file in one step."""

import contextlib
import ctypes
import os
import random
import sys
from collections.abc import Callable
from typing import Any, Self

import numpy as np

Bytes = bytes | np.ndarray  # an array here has one dimension, is contiguous and holds uint8

SUPPORTED = hasattr(os, "preadv")

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_renameat2: Callable[..., int] | None = (
    getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
)
_names = random.Random()  # a seed that the user sets must not make names collide


class Extent:
    """A run of bytes in an open file."""

    __slots__ = ("descriptor", "size", "start")

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self.descriptor = descriptor
        self.start = start
        self.size = size

    def part(self, start: int, size: int) -> "Extent":
        if start < 0 or start + size > self.size:
            raise ValueError(f"its {self.size} bytes don't include {size} at offset {start}")
        return Extent(self.descriptor, self.start + start, size)

    def first_bytes(self, most: int) -> memoryview:
        out = np.empty(min(most, self.size), np.uint8)
        self.part(0, out.size).read_into(out)
        return out.data

    def read_into(self, out: np.ndarray) -> None:
        """`out` has exactly as many bytes as this."""
        done = 0
        while done < self.size:
            rest: Any = out[done:] if done else out
            count = os.preadv(self.descriptor, [rest], self.start + done)
            if not count:
                raise ValueError("it shrank while it was being read")
            done += count


class Opened:
    """Opens a file for a `with` block, which gets all of it, or None if it doesn't exist."""

    __slots__ = ("_descriptor", "_path")

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = -1

    def __enter__(self) -> Extent | None:
        try:
            self._descriptor = os.open(self._path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            return Extent(self._descriptor, 0, os.fstat(self._descriptor).st_size)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)


class Draft:
    """The next contents of a file, which take its place if the `with` block ends without error.

    A draft that nothing was written to removes the file. The name of a draft is no chunk's key,
    so Zarr ignores one that a killed process leaves behind.
    """

    __slots__ = ("_descriptor", "_is_scratch", "_name", "_path", "size")

    def __init__(self, path: str, *, is_scratch: bool = False) -> None:
        self._path = path
        self._is_scratch = is_scratch
        self._name = f"{path}.{os.getpid():x}-{_names.getrandbits(64):x}.partial"
        self._descriptor = -1
        self.size = 0

    def append(self, data: Bytes) -> None:
        self.put(self.size, data)

    def put(self, offset: int, data: Bytes) -> None:
        if self._descriptor < 0:
            self._descriptor = _create(self._name, os.O_WRONLY | os.O_EXCL)
        rest = memoryview(data)  # type: ignore[arg-type]
        while rest:
            count = os.pwrite(self._descriptor, rest, offset)
            offset += count
            rest = rest[count:]
        self.size = max(self.size, offset)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._descriptor < 0:
            if kind is None:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._path)
            return
        published = False
        try:
            os.close(self._descriptor)  # where a network file system reports a full disk
            if kind is None:
                _publish(self._name, self._path, self._is_scratch)
                published = True
        finally:
            if not published:
                with contextlib.suppress(OSError):
                    os.unlink(self._name)


def _create(path: str, flags: int) -> int:
    """Opens a file, making it and its directory if need be."""
    flags |= os.O_CREAT
    try:
        return os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, flags, 0o666)


def _publish(draft: str, path: str, is_scratch: bool) -> None:
    # When a rename replaces a file, ext4 first sends the new data to the disk, so a power cut
    # leaves the old chunk or the new. That takes several times as long as writing did. Scratch is
    # not worth it, and an exchange is as atomic without it.
    if not (is_scratch and _exchange(draft, path)):
        os.replace(draft, path)
        return
    try:
        os.unlink(draft)
    except IsADirectoryError:
        _exchange(draft, path)
        raise


def _exchange(first: str, second: str) -> bool:
    """Swaps two names. False if one is missing, or if the file system can't."""
    return _renameat2 is not None and not _renameat2(
        _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE
    )
