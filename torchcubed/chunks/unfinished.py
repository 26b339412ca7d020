"""Where unfinished writes keep their records, and the marks that keep readers from a mixture.

A write marks a region before it changes the first stored chunk there. The mark goes when all of
the region has been written, by that write or by a later one.
"""

import os
import re
import threading
import weakref
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

from zarr.abc.store import Store
from zarr.core.sync import sync
from zarr.storage import MemoryStore, StorePath

from torchcubed.chunks.draft_store import JOURNALS
from torchcubed.chunks.inventory import forget_listing
from torchcubed.chunks.layout import root_directory

Bounds = Sequence[Sequence[int]]  # a start and a stop on each axis
_MARK = re.compile(r"changing-([0-9a-f]{32})-(\d+)((?:-\d+_\d+)*)")


class Mark(NamedTuple):
    """All of it is in the name of its key, which a power cut leaves whole."""

    journal: str
    depth: int  # of the array below the folder that has the journal
    bounds: Bounds

    @property
    def name(self) -> str:
        region = "".join(f"-{start}_{stop}" for start, stop in self.bounds)
        return f"changing-{self.journal}-{self.depth}{region}"

    def refusal(self, array: StorePath) -> ValueError:
        directory = root_directory(array.store)
        place = os.path.abspath(os.path.join(directory, array.path)) if directory else str(array)
        root = place.rstrip("/").rsplit("/", self.depth)[0]
        root = repr(root) if directory else root  # other stores have no text to be opened by
        return ValueError(
            f"{place} holds a mixture of old and new values, because a write to it was interrupted "
            f"or is still running. Repeat that call, or call torchcubed.lazy.finish_write({root})"
        )


def marks_of(array: StorePath) -> list[Mark]:
    marks = []
    for found in filter(None, map(_MARK.fullmatch, _names_in(journals_of(array)))):
        bounds = [list(map(int, each.split("_"))) for each in found[3].split("-")[1:]]
        marks.append(Mark(found[1], int(found[2]), bounds))
    return marks


def _names_in(folder: StorePath) -> list[str]:
    if (directory := root_directory(folder.store)) is not None:
        with suppress(OSError):
            return os.listdir(os.path.join(directory, folder.path))
        return []
    # A reader may have no right to list a store, and each kind of store has its own error for that.
    with suppress(Exception):
        return names_in(folder)
    return []


def names_in(folder: StorePath) -> list[str]:
    async def listed(names: AsyncIterator[str]) -> list[str]:
        return [name async for name in names]

    forget_listing(folder)
    return sync(listed(folder.store.list_dir(folder.path)))


def overlap(one: Bounds, other: Bounds) -> bool:
    return all(a[0] < b[1] and b[0] < a[1] for a, b in zip(one, other, strict=False))


def contains(outer: Bounds, inner: Bounds) -> bool:
    return all(a[0] <= b[0] and b[1] <= a[1] for a, b in zip(outer, inner, strict=False))


def needs_metadata_first(store: Store) -> bool:
    """Whether metadata must be stored before chunks, as Icechunk takes none outside the shape.

    That is safe there, because nobody else sees a session until it is committed.
    """
    return type(store).__name__ == "IcechunkStore"


def holds_journals(store: Store) -> bool:
    return store.supports_deletes and store.supports_listing and not needs_metadata_first(store)


def journals_of(root: StorePath) -> StorePath:
    """Where the journals and the marks of `root` are kept.

    Changes to an Icechunk session or a zip file die with the process, so their journals may too.
    """
    if holds_journals(root.store):
        return root / JOURNALS
    return StorePath(MemoryStore(_Records.of(root.store)), root.path) / JOURNALS


class _Records(dict[str, Any]):
    """The journals of equal stores. An Icechunk session gives a new store each time."""

    store: Store
    _all: ClassVar = weakref.WeakValueDictionary[int, "_Records"]()
    _in_use: ClassVar[dict[int, "_Records"]] = {}  # only these keep their session alive
    _lock = threading.Lock()

    @classmethod
    def of(cls, store: Store) -> "_Records":
        with cls._lock:
            cls._in_use = {key: each for key, each in cls._in_use.items() if each}
            found = next((each for each in cls._all.values() if each.store == store), None)
            if found is None:
                found = cls()
                found.store, cls._all[id(found)] = store, found
            return found

    def __setitem__(self, key: str, value: Any) -> None:
        with self._lock:
            super().__setitem__(key, value)
            self._in_use[id(self)] = self
