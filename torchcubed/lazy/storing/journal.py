"""The record that a write keeps in its target until it has finished.

A write has `BEGUN` while it computes, and readers see none of its values. Once it is `COMMITTED`,
all its values are stored somewhere, and each remaining step may be repeated any number of times.
"""

import itertools
import json
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Container, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import zarr
from zarr.core.sync import sync
from zarr.storage import LocalStore, StorePath

from torchcubed.chunks.draft_store import JOURNALS, DraftStore
from torchcubed.chunks.layout import stored_lengths
from torchcubed.chunks.unfinished import (
    Mark,
    contains,
    holds_journals,
    journals_of,
    marks_of,
    names_in,
    needs_metadata_first,
    overlap,
)
from torchcubed.lazy.storing.keys import (
    NODES,
    array_at,
    children_of,
    delete,
    directory_at,
    has_node,
    is_plain_directory,
    prune,
    put,
    text_at,
)
from torchcubed.plan.grid import Grid

# A journal's states, in order. It is CLEARED once what it replaces is out of the way.
BEGUN, COMMITTED, CLEARED, APPLIED = "begun", "committed", "cleared", "applied"
# How values reach their place:
DIRECT = "direct"  # straight there, where they destroy nothing
HIDDEN = "hidden"  # straight there, but no metadata shows them yet
COPIED = "copied"  # from the stage, by a second computation
RENAMED = "renamed"  # from the stage, by renaming the file of each chunk
MOVED = "moved"  # from the stage, by renaming a whole array or file

# The names in an array's folder: chunks, with the suffixes of temporary files, and metadata.
_ARRAYS_OWN = re.compile(r"(c|\d+)(\.\d+)*(\..*(partial|lock))?|zarr\.json|\.zarray|\.zattrs")


@dataclass
class Entry:
    """The values for one region of one array, or one file."""

    path: str  # below the journal's root
    route: str
    region: list[list[int]] = field(default_factory=list)
    shape: list[int] = field(default_factory=list)
    old_shape: list[int] | None = None  # None if the write makes the array
    fields: list[str] = field(default_factory=list)  # of a structured dtype
    is_in_memory: bool = False
    writes_empty_chunks: bool = True
    # The stored chunks that it touches, if it shares some and their store has no locks.
    reach: list[list[int]] = field(default_factory=list)
    spared: list[str] = field(default_factory=list)  # what was in a new array's folder before

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(*bounds) for bounds in self.region)

    @property
    def grows(self) -> bool:
        return self.old_shape not in (None, self.shape)

    @property
    def overwrites(self) -> bool:
        """Whether it changes the values of an array that keeps its shape."""
        return self.old_shape == self.shape

    @property
    def is_marked(self) -> bool:
        """Whether readers could see some of its values among the old ones."""
        return self.overwrites and self.route != DIRECT

    def covers(self, other: "Entry") -> bool:
        return self.overwrites and self.shape == other.shape and contains(self.region, other.region)

    def meets(self, other: "Entry") -> bool:
        """Whether this entry may change what the other, of the same array, has left unfinished."""
        # Jobs that write different variables at once each write the same coordinates.
        is_shared = self.is_in_memory and other.is_in_memory and self.shape == other.shape
        if other.route == DIRECT or (is_shared and not other.grows):
            return False
        if self.shape != other.shape or None in (self.old_shape, other.old_shape):
            return not (self.grows or other.grows) or HIDDEN == self.route == other.route
        return overlap(self.region, other.region)


@dataclass
class Record:
    """What a journal holds, as JSON. It names no store, so it holds no credentials."""

    entries: list[Entry]
    documents: dict[str, str]  # the metadata to store, by key below the root
    # What those keys held, if readers see the new metadata before the chunks are there.
    before: dict[str, str | None]
    replaces: bool  # all else below the root
    makes_root: bool
    consolidates: int | None  # the format of the metadata to consolidate at the top of the store
    path: str  # of the root within its store
    calls: list[str]  # the fingerprints of the calls that this write is a part of
    transaction: str  # shared by the journals of all the targets that are written together
    allowed_mem: int
    is_update: bool  # its values are computed from those of a target
    work_dir: str | None = None  # that holds the stage. None if it is beside the journal
    state: str = BEGUN
    extent: str = ""  # a digest of the transaction's regions, if it has other journals


class Journal:
    def __init__(self, root: StorePath, record: Record, name: str | None = None) -> None:
        self.root, self.record, self.name = root, record, name or uuid.uuid4().hex
        self._folder = journals_of(root)
        self._key = self._folder / f"{self.name}.json"
        self.own_stage = self._folder / self.name

    def __str__(self) -> str:
        return str(self._key)

    @property
    def appends(self) -> bool:
        return any(entry.grows for entry in self.record.entries)

    def save(self, state: str) -> None:
        self.record.state = state
        put(self._key, json.dumps(asdict(self.record)))

    def mark(self) -> None:
        for place, _, mark in self._marks(self.record.entries):
            put(journals_of(place) / mark.name, "")

    def obstacles(self, own: Container[str]) -> Iterator[ValueError]:
        """For each other write that is changing a stored chunk beside this one, how to end it."""
        for place, entry, _ in self._marks([each for each in self.record.entries if each.reach]):
            for mark in marks_of(place):
                is_beside = not overlap(entry.region, mark.bounds)
                if mark.journal not in own and is_beside and overlap(entry.reach, mark.bounds):
                    yield mark.refusal(place)

    def owes(self, entry: Entry) -> bool:
        """False once the entry's region has been written, by this write or by a later one."""
        marks = list(self._marks([entry]))
        return not marks or any(
            sync((journals_of(at) / mark.name).exists()) for at, _, mark in marks
        )

    def unmark(self, *, is_written: bool) -> None:
        """Remove its own marks, and if its values are in place, those of all that it wrote over."""
        for place, entry, own in self._marks(self.record.entries):
            for mark in marks_of(place):
                if mark == own or (is_written and contains(entry.region, mark.bounds)):
                    delete_record(place, mark.name)
        for mark in marks_of(self.root) if is_written and self.record.makes_root else ():
            delete_record(self.root, mark.name)

    def _marks(self, entries: list[Entry]) -> Iterator[tuple[StorePath, Entry, Mark]]:
        for entry in (each for each in entries if each.is_marked):
            for name in entry.fields or [""]:
                path = posixpath.join(entry.path, name).strip("/")
                depth = path.count("/") + bool(path)
                yield self.root / path, entry, Mark(self.name, depth, entry.region)

    def stored_state(self) -> str | None:
        text = text_at(self._key)
        return None if text is None else json.loads(text)["state"]

    def remove(self) -> None:
        sync(self.own_stage.delete_dir())
        if directory := directory_at(self._folder):
            for partial in Path(directory).glob(f"{self.name}.*.partial"):  # of a killed save
                partial.unlink(missing_ok=True)
        delete_record(self.root, f"{self.name}.json")

    def clear(self) -> None:
        """Get what is replaced out of the way. Metadata goes first, so no reader sees holes."""
        old = sorted(children_of(self.root), key=lambda name: name not in (*NODES, ".zmetadata"))
        if is_plain_directory(self.root):
            # Deleting takes long, so it waits until the new data are in place.
            aside = Path(str(directory_at(self.own_stage)), "old")
            aside.mkdir(parents=True, exist_ok=True)
            for name in old:
                os.replace(Path(str(directory_at(self.root)), name), aside / name)
        elif not holds_journals(self.root.store):
            sync(self.root.delete_dir())
        else:
            for name in old:
                place = self.root / name
                sync(place.delete() if sync(place.exists()) else place.delete_dir())

    def move(self) -> None:
        new = Path(str(directory_at(self.own_stage)), "new")
        for staged in sorted(new.iterdir()) if new.exists() else ():
            target = Path(str(directory_at(self.root)), staged.name)
            if target.is_file():
                shutil.copymode(target, staged)
            os.replace(staged, target)

    def publish(self) -> None:
        """Store the metadata: arrays before their groups, which is when readers see them."""
        documents = self.record.documents
        if documents and self.root.path and not has_node(self.root):
            version: Any = 3 if "zarr.json" in documents else 2
            parent = posixpath.dirname(self.root.path)
            zarr.open_group(
                self.root.store, path=parent, mode="a", zarr_format=version, use_consolidated=False
            )
        order = sorted(documents, key=lambda key: (-key.count("/"), key.endswith(NODES)))
        for key in reversed(order) if needs_metadata_first(self.root.store) else order:
            put(self.root / key, documents[key])
        self._consolidate()

    def is_published(self) -> bool:
        """Whether the metadata of its arrays, and that of the root, have been stored."""
        below = {key: text for key, text in self.record.documents.items() if "/" in key}
        return has_node(self.root) and all(text_at(self.root / k) == below[k] for k in below)

    def _consolidate(self) -> None:
        if version := self.record.consolidates:
            # zarr would warn of the journals, and of the chunks of other jobs' new arrays.
            draft: Any = DraftStore(self.root.store, leftovers(self.root))
            zarr.consolidate_metadata(draft, zarr_format=version)  # type: ignore[arg-type]
            for key, value in draft.changes.items():
                sync(self.root.store.set(key, value))

    def take_back(self) -> None:
        """Delete the hidden chunks of a write that was not committed.

        An array that somebody has made or resized since then is theirs, and is left alone.
        """
        hidden = [entry for entry in self.record.entries if entry.route == HIDDEN]
        found = [array_at(self.root / entry.path) for entry in hidden]
        pairs = list(zip(hidden, found, strict=True))
        restores = bool(self.record.before) and all(
            (None if array is None else list(array.shape)) in (entry.shape, entry.old_shape)
            for entry, array in pairs
        )
        is_unborn = self.record.makes_root and not has_node(self.root)
        for entry, array in pairs:
            place = self.root / entry.path
            if entry.old_shape is None and (restores or is_unborn or not has_node(place)):
                for name in children_of(place) if holds_journals(place.store) else [""]:
                    is_ours = not name or name in entry.fields or _ARRAYS_OWN.fullmatch(name)
                    if is_ours and name not in entry.spared:
                        delete(place / name)
                prune(place)
            elif array is not None and (restores or list(array.shape) == entry.old_shape):
                _empty(array, entry)
        if restores:
            for key, text in self.record.before.items():
                if text is not None:
                    put(self.root / key, text)
                elif sync((self.root / key).exists()):
                    sync((self.root / key).delete())
            if self.root.path or not self.record.makes_root:
                self._consolidate()
            elif self.record.consolidates == 2:
                sync((self.root / ".zmetadata").delete())
        if is_unborn:  # the groups of a tree that were stored before its root
            for key in self.record.documents:
                if sync((self.root / key).exists()):
                    sync((self.root / key).delete())
        if self.record.makes_root:
            for key in sorted(self.record.documents | self.record.before, reverse=True, key=len):
                prune(self.root / posixpath.dirname(key))


def journals_at(root: StorePath) -> list[Journal]:
    folder, found = journals_of(root), []
    for name in names_in(folder):
        if re.fullmatch(r"[0-9a-f]{32}\.json", name) and (text := text_at(folder / name)):
            record = Record(**json.loads(text))
            record.entries = [Entry(**entry) for entry in record.entries]  # type: ignore[arg-type]
            found.append(Journal(root, record, name.removesuffix(".json")))
    return found


def journals_above(root: StorePath) -> Iterator[tuple[Journal, str]]:
    """The journals of the groups around `root`, each with the path from there to `root`."""
    if directory := directory_at(root):
        for parent in Path(directory).parents:
            if os.path.isdir(parent / JOURNALS):
                below = Path(directory).relative_to(parent).as_posix()
                yield from ((each, below) for each in journals_at(StorePath(LocalStore(parent))))
        return
    parts = root.path.split("/") if root.path else []
    for depth in range(len(parts)):
        above = StorePath(root.store, "/".join(parts[:depth]))
        yield from ((each, "/".join(parts[depth:])) for each in journals_at(above))


def leftovers(root: StorePath) -> list[str]:
    """The folders that hold only chunks of uncommitted writes."""
    begun = [each.record for each in journals_at(root) if each.record.state == BEGUN]
    if any(record.makes_root and not record.replaces for record in begun) and not has_node(root):
        return [root.path]
    new = (e for record in begun for e in record.entries if e.route == HIDDEN and not e.old_shape)
    return [place.path for entry in new if not has_node(place := root / entry.path)]


def delete_record(root: StorePath, name: str) -> None:
    """Delete a key among the journals of `root`, and their folder if it was the last."""
    sync((journals_of(root) / name).delete())
    prune(journals_of(root))


def _empty(array: zarr.Array, entry: Entry) -> None:
    """Give the region that an append added its fill value again, one stored chunk at a time."""
    metadata: Any = array.metadata.update_shape(tuple(entry.shape))
    config: Any = {"write_empty_chunks": False}
    grown = zarr.Array(zarr.AsyncArray(metadata, array.store_path, config))
    grid, region = Grid.of(stored_lengths(grown), grown.shape), entry.slices
    ranges = [grid.covering(axis, part.start, part.stop) for axis, part in enumerate(region)]
    for coords in itertools.product(*ranges):
        key = array.store_path / metadata.encode_chunk_key(coords)
        if not sync(key.exists()):
            continue
        chunk = grid.region(coords)
        pairs = zip(chunk, region, strict=True)
        common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        if common == chunk:
            sync(key.delete())
        else:
            fill = metadata.fill_value
            grown[common] = metadata.dtype.default_scalar() if fill is None else fill
