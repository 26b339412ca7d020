"""What a call is to write, and the route by which each part's values reach their place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from zarr.storage import StorePath

from torchcubed.chunks.inventory import has_any_chunk
from torchcubed.chunks.layout import config_of, directory_of, stored_lengths
from torchcubed.chunks.unfinished import holds_journals, marks_of, overlap
from torchcubed.compat.internals import CoreArray, LazyZarrArray
from torchcubed.compat.stores import StorageComparison
from torchcubed.lazy.build import Shape
from torchcubed.lazy.storing.journal import COPIED, DIRECT, HIDDEN, MOVED, RENAMED, Entry
from torchcubed.lazy.storing.keys import directory_at, is_plain_directory
from torchcubed.lazy.storing.renaming import can_rename
from torchcubed.lazy.storing.targets import arrays_in
from torchcubed.plan.grid import Grid, Region
from torchcubed.runtime.resume import may_be_old


@dataclass(eq=False)
class Part:
    """Values for a region of an array."""

    source: Any  # a lazy array, values in memory, or None if the region is only made
    target: Any  # with the metadata that it will have
    region: Region
    path: str  # below the root
    old_shape: Shape | None  # None if the write makes the array

    @property
    def is_lazy(self) -> bool:
        return isinstance(self.source, CoreArray)

    @property
    def is_new(self) -> bool:
        return self.old_shape != tuple(self.target.shape)

    @property
    def grows(self) -> bool:
        return self.is_new and self.old_shape is not None


@dataclass(eq=False)
class Change:
    """All that one call does to an array, to a group, or to the files of a directory."""

    root: StorePath
    call: Callable[[], str]  # gives the call's fingerprint
    parts: list[Part] = field(default_factory=list)
    # For each file's name, what writes it, given the path to write to.
    files: dict[str, Callable[[str], None]] = field(default_factory=dict)
    documents: dict[str, str] = field(default_factory=dict)  # new metadata, by key below the root
    before: dict[str, str | None] = field(default_factory=dict)  # what those keys held
    replaces: bool = False  # data that is below the root
    makes_root: bool = False
    consolidates: int | None = None
    is_shown: bool = False  # a delayed write has stored its metadata already
    ended: Callable[[bool], None] = lambda is_finished: None  # called after its transaction

    def overwritten(self) -> list[Any]:
        """The arrays whose present values it may change."""
        if self.replaces:
            return [LazyZarrArray(self.root.store, (), "u1", (), self.root.path)]
        return [part.target for part in self.parts if not part.is_new]


def destroy(changes: Sequence[Change], inputs: Sequence[Any]) -> bool:
    """Whether the changes may alter values that the computation reads."""
    comparison = StorageComparison()
    targets = [target for change in changes for target in change.overwritten()]
    return any(comparison.may_share(each, target) for target in targets for each in inputs)


def without_values(change: Change, parts: Sequence[Part]) -> Change:
    """The change, with these of its parts only made, if they are new, and not written."""
    kept = [replace(part, source=None) if part in parts else part for part in change.parts]
    return replace(change, parts=[part for part in kept if part.is_new or part.source is not None])


def route_of(
    change: Change, part: Part, work_dir: str | None, is_update: bool, resume: bool
) -> str:
    if change.replaces:
        return MOVED if is_plain_directory(change.root) or part.source is None else COPIED
    if part.is_new:
        return HIDDEN
    if not is_update and not _needs_stage(change, part, resume):
        return DIRECT
    beside = directory_at(change.root) if work_dir is None and part.is_lazy else None
    return RENAMED if can_rename(part.target, part.region, beside) else COPIED


def _needs_stage(change: Change, part: Part, resume: bool) -> bool:
    """Whether writing the part straight to its array could spoil values that are there."""
    arrays, bounds = arrays_in(part.target), [(each.start, each.stop) for each in part.region]
    if any(overlap(mark.bounds, bounds) for a in arrays for mark in marks_of(a.store_path)):
        return True
    if _reach(part) and holds_journals(change.root.store):
        return True
    if not part.is_lazy:  # xarray writes coordinates again with each new variable or append
        return not _is_stored(part)
    if any(each.grows for each in change.parts):
        return True  # an append that fails is taken back whole
    # An Icechunk session is a stage itself, and with `resume` the chunks are this write's own.
    is_resumed = resume and not may_be_old(part.target, part.region)
    if is_resumed or not holds_journals(change.root.store):
        return False
    return any(has_any_chunk(array, part.region) for array in arrays)


def _reach(part: Part) -> list[list[int]]:
    """The bounds of the part's stored chunks, if it has only some of one that no lock can guard."""
    array = arrays_in(part.target)[0]
    if part.is_new or (part.is_lazy and directory_of(array)):  # a task takes a lock file
        return []
    grid, reach = Grid.of(stored_lengths(array), array.shape), []
    for axis, (edges, each) in enumerate(zip(grid.edges, part.region, strict=True)):
        chunks = grid.covering(axis, each.start, each.stop)
        if not chunks:
            return []
        reach.append([int(edges[chunks.start]), int(edges[chunks.stop])])
    return [] if reach == [[each.start, each.stop] for each in part.region] else reach


def _is_stored(part: Part) -> bool:
    try:
        stored = part.target[part.region or ...]
    except Exception:  # a damaged chunk, which this write mends. Each codec has errors of its own
        return False
    return np.array_equal(stored, part.source, equal_nan=np.asarray(stored).dtype.kind in "fc")


def entry_of(part: Part, route: str) -> Entry:
    return Entry(
        part.path,
        route,
        [[int(each.start), int(each.stop)] for each in part.region],
        list(part.target.shape),
        None if part.old_shape is None else list(part.old_shape),
        list(part.target) if isinstance(part.target, dict) else [],
        not part.is_lazy,
        config_of(arrays_in(part.target)[0]).write_empty_chunks,
        _reach(part),
    )
