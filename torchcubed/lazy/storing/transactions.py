"""The one path of every write: it is finished, or it never happened, or it can be finished.

1. A journal is put in each target, and what earlier writes left there is settled.
2. All values are computed. Those that would destroy anything go to a stage.
3. The regions that will change are marked, and the journals are committed.
4. Staged values go to their targets, the metadata is stored, and the journals are removed.
"""

import importlib
import itertools
import logging
import random
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from zarr.storage import StorePath

from torchcubed.chunks.unfinished import needs_metadata_first
from torchcubed.compat.internals import Spec, cubed_compute, cubed_plan
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.storing import stages
from torchcubed.lazy.storing.changes import Change, Part, destroy, entry_of, route_of
from torchcubed.lazy.storing.collisions import collide, covers
from torchcubed.lazy.storing.fingerprints import fingerprint
from torchcubed.lazy.storing.journal import (
    APPLIED,
    BEGUN,
    COMMITTED,
    COPIED,
    DIRECT,
    HIDDEN,
    MOVED,
    Entry,
    Journal,
    Record,
    journals_above,
    journals_at,
)
from torchcubed.lazy.storing.keys import children_of, directory_at, prune
from torchcubed.lazy.storing.stages import Stage
from torchcubed.lazy.storing.targets import place_of
from torchcubed.lazy.storing.writing import Write, written
from torchcubed.runtime.resume import flagged

_log = logging.getLogger("torchcubed")
_PATIENCE_SECONDS, _LONGEST_PAUSE_SECONDS, _QUIET_TRIES = 600, 1.0, 20


def perform(
    changes: list[Change],
    inputs: Sequence[Any],
    spec: Spec,
    run: stages.Run,
    *,
    resume: bool = False,
    compute: Callable[[dict[Part, Write]], None] | None = None,
    afterwards: Callable[[], None] = lambda: None,
    cubeds: dict[str, Any] | None = None,
) -> None:
    """Make all the changes, or finish them if the same call was interrupted.

    Args:
        inputs: What the lazy sources read.
        compute: Stores the lazy sources, in place of `run`. It is told which go to a stage.
        afterwards: The rest of the call, which needs the new values in their targets.
        cubeds: Options of the operations that write to the targets.
    """
    found = [(change, journals_at(change.root)) for change in changes]
    if repeated := _repeated(found):
        _log.warning("Finishing the interrupted write to %s, not repeating it", repeated[0].root)
        _finish(_stages_left(repeated, spec, cubeds or {}), spec, run, afterwards)
        if not (found := [f for f in found if f[0].call() not in repeated[0].record.calls]):
            return
        changes = [change for change, _ in found]

    is_update = destroy(changes, inputs)
    if resume and is_update:
        raise ValueError(
            f"resume=True can't tell the old chunks of {changes[0].root} from the new, because "
            "this computation also reads it. Leave it out: an interrupted update is finished by "
            "repeating the call"
        )
    journals = _journals_for(changes, spec, is_update=is_update, resume=resume)
    pairs = list(zip(changes, journals, strict=True))
    superseded = [
        old
        for (change, journal), (_, there) in zip(pairs, found, strict=True)
        for old in _settle(journal, there, spec, resume=resume)
    ]
    kept = [journal for journal in journals if _needs_journal(journal.record)]
    stage_of = {journal: Stage(journal, spec, cubeds or {}) for journal in kept}
    entries = [
        (journal, number, part)
        for change, journal in pairs
        for number, part in enumerate(change.parts)
        if journal in stage_of
    ]
    overwritten = [
        (part.target, part.region)
        for journal, number, part in entries
        if journal.record.entries[number].is_marked and not is_update
    ]
    with flagged(overwritten):
        with _taken_back_on_failure(kept, spec):
            for journal in kept:
                journal.save(BEGUN)
                if journal.record.before and needs_metadata_first(journal.root.store):
                    journal.publish()
            staged = {
                part: write
                for journal, number, part in entries
                if (write := stage_of[journal].add(number, part.source, part.target))
            }
            if copies := [x for stage in stage_of.values() for x in stage.copying]:
                cubed_plan(*copies).validate()
            _store(pairs, staged, compute, run)
            _commit(list(stage_of.values()), superseded, spec)
        _finish(list(stage_of.values()), spec, run, afterwards)


def _commit(kept: list[Stage], superseded: list[Journal], spec: Spec) -> None:
    journals = [stage.journal for stage in kept]
    _check_still_ours(journals)
    for stage in kept:
        stage.seal()
    for old in superseded:
        stages.discard(old, spec)  # its marks stay until the values of this write are in place
    _mark(journals, {each.name for each in (*journals, *superseded)})
    # New arrays alone need no commit, because repeating their write does no harm.
    for journal in journals if any(map(_needs_commit, journals)) else ():
        journal.save(COMMITTED)


def _check_still_ours(journals: list[Journal]) -> None:
    for journal in journals:
        if journal.stored_state() is None:
            raise RuntimeError(
                f"Another write to {journal.root} began while this one was computing, so this "
                "one is abandoned. Run them one after the other"
            )


def _mark(journals: list[Journal], own: set[str]) -> None:
    """Marks are also how writes take turns at a stored chunk that they share.

    Of two that mark at once, at least one sees the other's mark, and takes its own away again.
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for tries in itertools.count():
        for journal in journals:
            journal.mark()
        if not (obstacles := [each for journal in journals for each in journal.obstacles(own)]):
            return
        for journal in journals:
            journal.unmark(is_written=False)
        if time.monotonic() > deadline:
            raise obstacles[0]
        if tries == _QUIET_TRIES:
            _log.warning("Waiting for a write that shares a stored chunk: %s", obstacles[0])
        time.sleep(random.SystemRandom().uniform(0, _LONGEST_PAUSE_SECONDS))
        _check_still_ours(journals)


def finish_write(
    *stores: Any,
    path: str | None = None,
    spec: Spec | None = None,
    storage_options: dict[str, Any] | None = None,
) -> bool:
    """Finish an interrupted write from the values that it kept, or clear away what it left.

    >>> keys = {}
    >>> torchcubed.lazy.to_zarr(cubed.ones(4, chunks=2, spec=spec), keys)
    >>> torchcubed.lazy.finish_write(keys)
    False

    Returns True if a write is now finished, so that its call must not be repeated. With False the
    targets hold what they held before that call. No write to them may be running.

    Args:
        stores: Each array or group that the call wrote to, as a path, a URL, a Zarr store or the
            open array. For netCDF files it is their directory.
        path: Of the array or group within each store.
        spec: For the copying. By default that runs on this machine, within the call's own bound.
    """
    roots = [place_of(store, path, storage_options) for store in stores]
    journals = [journal for root in roots for journal in journals_at(root)]
    is_finished = False
    for transaction in {journal.record.transaction for journal in journals}:
        together = [journal for journal in journals if journal.record.transaction == transaction]
        first = together[0].record
        ours = importlib.import_module("torchcubed")
        chosen = spec or Spec(allowed_mem=first.allowed_mem, array_namespace=ours)  # type: ignore[call-arg]
        for journal in together:
            if journal.record.consolidates and journal.record.path != journal.root.path:
                raise ValueError(
                    f"The metadata of {journal.root} is consolidated at the top of its store: "
                    f"pass that store, and path={journal.record.path!r}"
                )
        if any(journal.record.state != BEGUN for journal in together):
            _finish(_stages_left(together, chosen, {}), chosen, compute_all)
            is_finished = True
        else:
            for journal in together:
                take_back(journal, chosen)
    return is_finished


def compute_all(arrays: Sequence[Lazy], **options: Any) -> None:
    """Compute arrays, those of each Spec together."""
    while arrays:
        spec = arrays[0].spec
        alike, arrays = [x for x in arrays if x.spec == spec], [x for x in arrays if x.spec != spec]
        cubed_compute(*alike, _return_in_memory_array=False, **options)


def take_back(journal: Journal, spec: Spec) -> None:
    journal.take_back()
    _drop(journal, spec)
    if journal.record.makes_root:
        prune(journal.root)


def _drop(journal: Journal, spec: Spec) -> None:
    """Remove the records and the stage of a write that was not committed."""
    journal.unmark(is_written=False)
    stages.discard(journal, spec)


def refusal(journal: Journal) -> ValueError:
    return ValueError(
        f"An earlier write to {journal.root} was interrupted or is still running, and this call "
        f"can't be shown to be the same one, so nothing was written. To finish it, "
        f"{_how_to_finish([journal])}. "
        "If that returns True, the earlier write is complete and must not be repeated"
    )


def _how_to_finish(journals: list[Journal]) -> str:
    calls = []
    for root in (journal.root for journal in journals):
        directory = directory_at(StorePath(root.store))
        store = repr(directory) if directory else f"<{root.store}>"
        calls.append(f"finish_write({store}{f', path={root.path!r}' if root.path else ''})")
    return "call " + " and ".join(f"torchcubed.lazy.{call}" for call in dict.fromkeys(calls))


def _repeated(found: list[tuple[Change, list[Journal]]]) -> list[Journal]:
    """The journals that the same call left, if it got as far as committing one."""
    for change, journals in found:
        for record in (journal.record for journal in journals):
            if record.state != BEGUN and record.calls and change.call() in record.calls:
                everyone = {journal.name: journal for _, there in found for journal in there}
                return [j for j in everyone.values() if j.record.transaction == record.transaction]
    return []


def _journals_for(
    changes: list[Change], spec: Spec, *, is_update: bool, resume: bool
) -> list[Journal]:
    journals, transaction = [], uuid.uuid4().hex
    for change in changes:
        work_dir = stages.work_dir_for(change.root, spec, updates=is_update and not change.replaces)
        routes = [route_of(change, part, work_dir, is_update, resume) for part in change.parts]
        entries = [*map(entry_of, change.parts, routes), *(Entry(n, MOVED) for n in change.files)]
        is_first = needs_metadata_first(change.root.store) and not change.replaces
        record = Record(
            entries,
            change.documents,
            change.before if change.is_shown or is_first else {},
            change.replaces,
            change.makes_root,
            change.consolidates,
            change.root.path,
            [],
            transaction,
            spec.allowed_mem,
            is_update,
            work_dir if COPIED in routes else None,
        )
        journals.append(Journal(change.root, record))
    if len(journals) > 1:
        extent = fingerprint([(e.path, e.region) for each in journals for e in each.record.entries])
        for journal in journals:
            journal.record.extent = extent
    # A fingerprint reads all operands in memory, so a write that may be repeated has none.
    if is_update or any(
        change.files or change.is_shown or (change.documents and not change.makes_root)
        for change in changes
    ):
        calls = list({change.call() for change in changes})
        for journal in journals:
            journal.record.calls = calls
    return journals


def _needs_journal(record: Record) -> bool:
    has_metadata = bool(record.documents or record.consolidates)
    return has_metadata or any(entry.route != DIRECT for entry in record.entries)


def _needs_commit(journal: Journal) -> bool:
    record = journal.record
    return bool(record.calls) or record.replaces or any(e.is_marked for e in record.entries)


def _settle(journal: Journal, there: list[Journal], spec: Spec, *, resume: bool) -> list[Journal]:
    """Deal with the unfinished writes in its way. Returns those that it makes pointless."""
    record, root = journal.record, journal.root
    paths = {entry.path for entry in record.entries if entry.path and entry.route != HIDDEN}
    others = [(other, "", "") for other in there]
    others += [(other, below, "") for other, below in journals_above(root)]
    others += [(other, "", path) for path in paths for other in journals_at(root / path)]
    abandoned, superseded = [], []
    for other, our_path, their_path in others:
        is_covered = covers(record, our_path, other, their_path)
        if not (is_covered or collide(record, our_path, other.record, their_path)):
            continue
        is_remade = (record.replaces or record.makes_root) and not our_path
        if other.record.state == BEGUN:
            abandoned.append(other)
        elif (is_covered or is_remade) and not record.is_update:
            superseded.append(other)
        else:
            raise refusal(other)
    for other in abandoned:
        if other.record.before or (resume and other.record.documents == record.documents):
            _drop(other, spec)  # its chunks stay: readers see them, or they are resumed
        else:
            take_back(other, spec)
    for entry in record.entries:
        if entry.route == HIDDEN and entry.old_shape is None and not record.before:
            resumed = [
                e for other in abandoned for e in other.record.entries if e.path == entry.path
            ]
            entry.spared = resumed[0].spared if resumed else children_of(root / entry.path)
    return superseded


def _store(
    pairs: list[tuple[Change, Journal]],
    staged: dict[Part, Write],
    compute: Callable[[dict[Part, Write]], None] | None,
    run: stages.Run,
) -> None:
    writes = {
        part: staged.get(part) or Write(part.target, part.region, needs_transaction=False)
        for change, _ in pairs
        for part in change.parts
        if part.source is not None
    }
    if compute:
        compute(staged)
    else:
        run([written(part.source, write) for part, write in writes.items() if part.is_lazy])
    for part, write in writes.items():
        if not part.is_lazy:
            write.target[write.region or ...] = part.source
    for change, journal in pairs:
        for name, write_file in change.files.items():
            folder = Path(str(directory_at(journal.own_stage)), "new")
            folder.mkdir(parents=True, exist_ok=True)
            write_file(str(folder / name))


def _stages_left(journals: list[Journal], spec: Spec, cubeds: dict[str, Any]) -> list[Stage]:
    if any(journal.record.state == APPLIED for journal in journals):
        return [Stage(journal, spec, cubeds) for journal in journals]
    return [Stage.left_by(journal, spec, cubeds) for journal in journals]


def _finish(
    kept: list[Stage], spec: Spec, run: stages.Run, afterwards: Callable[[], None] = lambda: None
) -> None:
    journals = [stage.journal for stage in kept]
    is_committed = any(journal.record.state != BEGUN for journal in journals)
    try:
        for journal in journals:
            if is_committed and journal.record.state == BEGUN:
                journal.save(COMMITTED)
        if not any(journal.record.state == APPLIED for journal in journals):
            stages.apply(kept, run)
        for journal in journals if is_committed else ():
            journal.save(APPLIED)
        afterwards()
        for journal in journals:
            stages.discard(journal, spec)
    except BaseException as error:
        if is_committed:
            _note_stage(error, journals)
            # The caller sees an error, and may repeat a call whose journal was just removed.
            for journal in (each for each in journals if each.record.state == APPLIED):
                with suppress(OSError):
                    journal.save(APPLIED)
        raise


def _note_stage(error: BaseException, journals: list[Journal]) -> None:
    # A program can't be built again as it was once the store that it reads has been replaced.
    is_replaced = any(journal.record.replaces for journal in journals)
    error.add_note(
        "The target may hold a part of this write, and all its values are kept. To finish it, "
        f"{'' if is_replaced else 'repeat the call, which applies nothing twice, or '}"
        f"{_how_to_finish(journals)}"
    )


@contextmanager
def _taken_back_on_failure(journals: list[Journal], spec: Spec) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A commit that was interrupted may still arrive, so its values must stay.
        if any(journal.record.state != BEGUN for journal in journals):
            _note_stage(error, journals)
            raise
        try:
            for journal in journals:
                if journal.stored_state() is None:  # another write has the target now
                    _drop(journal, spec)
                elif not _may_be_resumed(journal):
                    take_back(journal, spec)
        except Exception as failure:
            error.add_note(f"What this write left will be cleared by the next one: {failure!r}")
        raise


def _may_be_resumed(journal: Journal) -> bool:
    """The chunks of new arrays stay for `resume=True`, where they are in no reader's way."""
    record = journal.record
    if journal.appends or record.replaces or needs_metadata_first(journal.root.store):
        return False
    return bool(record.before) or (record.makes_root and bool(children_of(journal.root)))
