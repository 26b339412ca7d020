"""Where a write's values wait until all are computed, and how they get from there to the target."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import zarr
from zarr.codecs import Crc32cCodec
from zarr.core.sync import sync
from zarr.storage import StorePath

from torchcubed.chunks.draft_store import DraftStore, placed
from torchcubed.chunks.inventory import has_chunks, is_blank
from torchcubed.chunks.layout import SCRATCH
from torchcubed.chunks.regions import shape_of
from torchcubed.compat.internals import Spec, cubed_from_array
from torchcubed.lazy.build import Lazy, Shape, fitted_chunks
from torchcubed.lazy.storing.journal import (
    APPLIED,
    CLEARED,
    COMMITTED,
    COPIED,
    Entry,
    Journal,
    buffer_of,
    directory_at,
    holds_journals,
    needs_metadata_first,
)
from torchcubed.lazy.storing.targets import Fields, arrays_in, place_of
from torchcubed.lazy.storing.writing import Write, written
from torchcubed.runtime.work_dirs import work_dir_of

# Computes arrays, with the executor, callbacks and other options of the user's call.
Run = Callable[[Sequence[Lazy]], None]
_INTERMEDIATE_STORE = "<intermediate_store>"


def work_dir_for(root: StorePath, spec: Spec, *, replaces: bool) -> str | None:
    """The work directory for a write's stage, or None to keep the stage within the target.

    The target has room for the values, and every machine reaches it.
    """
    is_chosen = spec.work_dir is not None or spec.intermediate_store is not None
    is_detour = (
        spec.intermediate_store is None and "://" in work_dir_of(spec) and directory_at(root)
    )
    if holds_journals(root.store) and (replaces or is_detour or not is_chosen):
        return None
    if spec.intermediate_store is not None:
        return _INTERMEDIATE_STORE
    work_dir = work_dir_of(spec)
    return work_dir if "://" in work_dir else os.path.abspath(work_dir)


def stage_of(journal: Journal, spec: Spec) -> StorePath:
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


def create_staged(place: StorePath, target: Any, entry: Entry, chunks: Shape) -> Any:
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

    return _each_field(entry, lambda name: create(target[name] if name else target, name))


def copies_of(journal: Journal, spec: Spec, cubeds: dict[str, Any]) -> list[Lazy]:
    """The arrays whose computing copies the staged values that were not given in memory."""
    return [
        written(
            cubed_from_array(staged, staged.chunks, spec=spec),
            Write(target, entry.slices, needs_transaction=False),
            **cubeds,
        )
        for entry, staged, target in _staged(journal, spec)
        if not entry.is_in_memory
    ]


def apply(journals: list[Journal], spec: Spec, run: Run, cubeds: dict[str, Any]) -> None:
    """Take committed writes to their end, from wherever they were interrupted."""
    if any(journal.record.state == APPLIED for journal in journals):
        return
    staged = [(journal, *each) for journal in journals for each in _staged(journal, spec)]
    # Copying from a stage with no chunk at all fails at its first read, and changes nothing.
    is_harmless = all(
        not (journal.record.replaces or entry.is_in_memory) and all(map(is_blank, arrays_in(array)))
        for journal, entry, array, _ in staged
    )
    for journal, _, array, _ in () if is_harmless else staged:
        _check_complete(journal, array)
    for journal in journals:
        if journal.record.replaces and journal.record.state == COMMITTED:
            journal.clear()
            journal.save(CLEARED)
        if journal.record.replaces and needs_metadata_first(journal.root.store):
            journal.publish()
    if copies := [x for journal in journals for x in copies_of(journal, spec, cubeds)]:
        run(copies)
    for _, entry, array, target in staged:
        if entry.is_in_memory:
            target[entry.slices or ...] = array[...]
    for journal in journals:
        if journal.record.work_dir is None and directory_at(journal.root):
            journal.move()
        journal.publish()


def discard(journal: Journal, spec: Spec) -> None:
    """Delete the stage, and then the journal."""
    if journal.record.work_dir is not None:
        sync(stage_of(journal, spec).delete_dir())
    journal.remove()


def _staged(journal: Journal, spec: Spec) -> list[tuple[Entry, Any, Any]]:
    """Each entry that is copied, with its array in the stage and its target."""
    root, record = journal.root, journal.record
    entries = [(n, entry) for n, entry in enumerate(record.entries) if entry.route == COPIED]
    if not entries:
        return []
    stage = stage_of(journal, spec)
    draft = DraftStore(root.store, [root.path] if record.replaces else [])
    draft.changes |= {(root / key).path: buffer_of(text) for key, text in record.documents.items()}

    def target(entry: Entry, name: str) -> zarr.Array:
        place = root / entry.path / name
        config = {"write_empty_chunks": entry.writes_empty_chunks}
        return placed(zarr.open_array(draft, path=place.path, mode="r+"), place, config)

    def staged(number: int, name: str) -> zarr.Array:
        try:
            return zarr.open_array(stage.store, path=(stage / f"{number}/{name}").path, mode="r+")
        except FileNotFoundError as error:
            raise _lost(journal, stage) from error

    return [
        (
            entry,
            _each_field(entry, lambda name, number=number: staged(number, name)),
            _each_field(entry, lambda name, entry=entry: target(entry, name)),
        )
        for number, entry in entries
    ]


def _each_field(entry: Entry, array_of: Callable[..., zarr.Array]) -> Any:
    return Fields({name: array_of(name) for name in entry.fields}) if entry.fields else array_of("")


def _check_complete(journal: Journal, staged: Any) -> None:
    for array in arrays_in(staged):
        if array.size and not has_chunks(array, [range(count) for count in array.cdata_shape]):
            raise _lost(journal, array.store_path)


def _lost(journal: Journal, stage: StorePath) -> FileNotFoundError:
    return FileNotFoundError(
        f"An interrupted write has changed a part of {journal.root}, and the rest of its values, "
        f"in {stage}, are gone or can't be seen from this machine. Finish it where they can be "
        f"seen. If they are lost, delete {journal} and restore the data"
    )
