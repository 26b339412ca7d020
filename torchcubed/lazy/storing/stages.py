"""Where a write's values wait until all are computed, and how they get from there to the target."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from json import JSONDecodeError
from pathlib import Path
from typing import Any, NamedTuple

import zarr
from zarr.codecs import Crc32cCodec
from zarr.core.sync import sync
from zarr.storage import StorePath

from torchcubed.chunks.draft_store import DraftStore, placed
from torchcubed.chunks.inventory import has_chunks
from torchcubed.chunks.layout import SCRATCH, read_lengths
from torchcubed.chunks.regions import shape_of, whole
from torchcubed.chunks.unfinished import holds_journals, needs_metadata_first
from torchcubed.compat.internals import Spec, cubed_from_array
from torchcubed.lazy.build import Lazy, Shape, chunk_shape, fitted_chunks
from torchcubed.lazy.storing.journal import (
    CLEARED,
    COMMITTED,
    COPIED,
    MOVED,
    RENAMED,
    Entry,
    Journal,
)
from torchcubed.lazy.storing.keys import buffer_of, directory_at
from torchcubed.lazy.storing.renaming import ChunkFiles
from torchcubed.lazy.storing.targets import Fields, arrays_in, place_of
from torchcubed.lazy.storing.writing import Write, written
from torchcubed.runtime.work_dirs import work_dir_of

# Computes arrays, with the executor, callbacks and other options of the user's call.
Run = Callable[[Sequence[Lazy]], None]
_INTERMEDIATE_STORE = "<intermediate_store>"


def work_dir_for(root: StorePath, spec: Spec, *, updates: bool) -> str | None:
    """The work directory for a write's stage, or None to keep the stage within the target.

    The target has room for the values, and every machine reaches it. Only a write that `updates`
    arrays in place goes by a work directory that the user has chosen.
    """
    is_chosen = spec.work_dir is not None or spec.intermediate_store is not None
    is_detour = (
        spec.intermediate_store is None and "://" in work_dir_of(spec) and directory_at(root)
    )
    if holds_journals(root.store) and (is_detour or not (updates and is_chosen)):
        return None
    if spec.intermediate_store is not None:
        return _INTERMEDIATE_STORE
    work_dir = work_dir_of(spec)
    return work_dir if "://" in work_dir else os.path.abspath(work_dir)


def _place_of_stage(journal: Journal, spec: Spec) -> StorePath:
    # The stage must outlive a failure, so it is not in the folder that goes with this process.
    work_dir, name = journal.record.work_dir, f"staged-{journal.name}"
    if work_dir is None:
        return journal.own_stage
    if work_dir != _INTERMEDIATE_STORE:
        options = spec.storage_options if "://" in work_dir else None
        return place_of(f"{work_dir}/{name}", None, options)
    if spec.intermediate_store is None:
        raise ValueError(
            f"The values for {journal.root} are in the intermediate_store of the Spec that "
            "computed them: pass that Spec"
        )
    return place_of(spec.intermediate_store, name)


class _Copy(NamedTuple):
    entry: Entry
    staged: Any
    target: Any


class Stage:
    """The values of one journal that wait for its commit."""

    def __init__(self, journal: Journal, spec: Spec, cubeds: dict[str, Any]) -> None:
        self.journal, self._spec, self._cubeds = journal, spec, cubeds
        self._copies: list[_Copy] = []
        self._renames: list[ChunkFiles] = []

    def add(self, number: int, source: Any, target: Any) -> Write | None:
        """Make room for the values of an entry, and return the write that puts them there."""
        entry = self.journal.record.entries[number]
        if entry.route == COPIED:
            lengths = read_lengths(arrays_in(target)[0])
            chunks = _largest(lengths) if entry.is_in_memory else chunk_shape(source)
            array = _created(self._place / str(number), target, entry, chunks)
            self._copies.append(_Copy(entry, array, target))
            return Write(array, whole(array.shape), needs_transaction=False)
        if entry.route == RENAMED:
            place = self.journal.own_stage / str(number)
            self._add_renames(number, entry, target).begin()
        elif entry.route == MOVED:
            place = self.journal.own_stage / "new" / entry.path
        else:
            return None
        array = _each_field(entry, lambda name: placed(_field(target, name), place / name))
        return Write(array, entry.slices, needs_transaction=False)

    def seal(self) -> None:
        """Check that every task's values have arrived, before anything is destroyed for them."""
        lacking = [files.folder for files in self._renames if not files.seal()]
        for place in (*lacking, *self._incomplete_copies()):
            raise FileNotFoundError(
                f"Values that were computed for {self.journal.root} are not in {place}, so it is "
                "left as it was. Every worker must see the same files there as this machine"
            )

    @classmethod
    def left_by(cls, journal: Journal, spec: Spec, cubeds: dict[str, Any]) -> "Stage":
        """The stage of an interrupted write, checked for what a purge or a power cut has lost."""
        stage, root, record = cls(journal, spec, cubeds), journal.root, journal.record
        draft = DraftStore(root.store, [root.path] if record.replaces else [])
        draft.changes |= {(root / k).path: buffer_of(text) for k, text in record.documents.items()}

        def target(entry: Entry, name: str) -> zarr.Array:
            place = root / entry.path / name
            config = {"write_empty_chunks": entry.writes_empty_chunks}
            return placed(zarr.open_array(draft, path=place.path, mode="r+"), place, config)

        def staged(number: int, name: str) -> zarr.Array:
            place = stage._place / f"{number}/{name}"
            try:
                return zarr.open_array(place.store, path=place.path, mode="r+")
            except (FileNotFoundError, JSONDecodeError) as error:
                raise _lost(journal, place) from error

        for number, entry in enumerate(record.entries):
            if entry.route == COPIED and journal.owes(entry):
                opened = (partial(staged, number), partial(target, entry))
                stage._copies.append(_Copy(entry, *(_each_field(entry, each) for each in opened)))
            elif entry.route == RENAMED and journal.owes(entry):
                files = stage._add_renames(number, entry, target(entry, ""))
                if not files.is_intact():
                    raise _lost(journal, files.folder)
        for place in (*stage._incomplete_copies(), *stage._emptied_files()):
            raise _lost(journal, place)
        return stage

    @cached_property
    def copying(self) -> list[Lazy]:
        """The arrays whose computing copies the staged values that were not given in memory."""
        return [
            written(
                cubed_from_array(staged, staged.chunks, spec=self._spec),
                Write(target, entry.slices, needs_transaction=False),
                **self._cubeds,
            )
            for entry, staged, target in self._copies
            if not entry.is_in_memory
        ]

    def put_in_place(self) -> None:
        """All that needs no computation."""
        journal = self.journal
        for entry, staged, target in self._copies:
            if entry.is_in_memory:
                target[entry.slices or ...] = staged[...]
        for files in self._renames:
            files.move()
        if journal.record.work_dir is None and directory_at(journal.root):
            journal.move()

    @cached_property
    def _place(self) -> StorePath:
        return _place_of_stage(self.journal, self._spec)

    def _add_renames(self, number: int, entry: Entry, target: zarr.Array) -> ChunkFiles:
        folder = str(directory_at(self.journal.own_stage / str(number)))
        self._renames.append(ChunkFiles(folder, target, entry.slices))
        return self._renames[-1]

    def _incomplete_copies(self) -> Iterator[StorePath]:
        for array in (array for each in self._copies for array in arrays_in(each.staged)):
            if array.size and not has_chunks(array, [range(count) for count in array.cdata_shape]):
                yield array.store_path

    def _emptied_files(self) -> Iterator[Path]:
        """A power cut can leave new files empty, and those must not replace the old data."""
        if directory := directory_at(self.journal.own_stage / "new"):
            for path in Path(directory).rglob("*"):
                if path.is_file() and path.suffix != ".partial" and not path.stat().st_size:
                    yield path


def apply(stages: list[Stage], run: Run) -> None:
    """Take committed writes to their end, from wherever they were interrupted."""
    for journal in (stage.journal for stage in stages):
        if journal.record.replaces and journal.record.state == COMMITTED:
            journal.clear()
            journal.save(CLEARED)
        if journal.record.replaces and needs_metadata_first(journal.root.store):
            journal.publish()
    if copies := [x for stage in stages for x in stage.copying]:
        run(copies)
    for stage in stages:
        stage.put_in_place()
        stage.journal.unmark(is_written=True)
        stage.journal.publish()


def _largest(lengths: Sequence[Any]) -> Shape:
    return tuple(max(each) if isinstance(each, tuple) else each for each in lengths)


def _created(place: StorePath, target: Any, entry: Entry, chunks: Shape) -> Any:
    """An array for the values of one entry. All its chunks get stored, so a lost one is noticed."""
    shape = shape_of(entry.slices)

    def create(like: zarr.Array, path: str) -> zarr.Array:
        version = like.metadata.zarr_format
        is_raw = version == 3 and directory_at(place)  # compressing would cost more than it saves
        drafted = zarr.create_array(
            {},
            shape=shape,
            dtype=like.metadata.dtype,
            chunks=fitted_chunks(chunks, shape),
            compressors=Crc32cCodec() if is_raw else "auto",
            zarr_format=version,
            attributes={SCRATCH: True},
        )
        array = placed(drafted, place / path, {"write_empty_chunks": True})
        return array.update_attributes({})  # which stores the metadata, and makes no group

    return _each_field(entry, lambda name: create(_field(target, name), name))


def discard(journal: Journal, spec: Spec) -> None:
    """Delete the stage, and then the journal."""
    if journal.record.work_dir is not None:
        sync(_place_of_stage(journal, spec).delete_dir())
    journal.remove()


def _field(target: Any, name: str) -> zarr.Array:
    return target[name] if name else target


def _each_field(entry: Entry, array_of: Callable[..., zarr.Array]) -> Any:
    return Fields({name: array_of(name) for name in entry.fields}) if entry.fields else array_of("")


def _lost(journal: Journal, stage: object) -> FileNotFoundError:
    return FileNotFoundError(
        f"An interrupted write may have changed a part of {journal.root}, and the rest of its "
        f"values, in {stage}, are gone or can't be seen from this machine. Finish it where they "
        "can be seen. If they are lost, write the data anew, from a source other than this target"
    )
