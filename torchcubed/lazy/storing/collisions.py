"""Whether a new write meets an unfinished one, and whether it can take that one's place."""

import posixpath

from torchcubed.chunks.draft_store import is_within
from torchcubed.lazy.storing.journal import BEGUN, Entry, Journal, Record


def collide(ours: Record, our_path: str, theirs: Record, their_path: str) -> bool:
    """Whether two writes may change the same values. Both paths are below one folder."""
    if ours.replaces and is_within(their_path, our_path):
        return True
    if theirs.replaces and is_within(our_path, their_path):
        return True
    return any(
        (entry.meets(other) and not _may_overlap(ours, entry, theirs, other))
        or (other.grows and theirs.state != BEGUN and bool(theirs.documents))
        for other, entries in _by_array(ours, our_path, theirs, their_path)
        for entry in entries
    )


def _may_overlap(ours: Record, entry: Entry, theirs: Record, other: Entry) -> bool:
    """Jobs that run at once may write the same values, such as a coordinate that they share.

    A committed write leaves out a region that another has written since, but not a part of one.
    """
    if ours.is_update or not (entry.overwrites and other.overwrites):
        return False
    return not theirs.is_update if theirs.state == BEGUN else entry.covers(other)


def covers(ours: Record, our_path: str, theirs: Journal, their_path: str) -> bool:
    """Whether one write sets every value that the other does, as its repeat would."""
    if theirs.record.extent not in ("", ours.extent):
        return False
    pairs = _by_array(ours, our_path, theirs.record, their_path)
    if not pairs or not all(any(e.covers(other) for e in entries) for other, entries in pairs):
        return False
    return not theirs.appends and (not theirs.record.documents or theirs.is_published())


def _by_array(
    ours: Record, our_path: str, theirs: Record, their_path: str
) -> list[tuple[Entry, list[Entry]]]:
    """Each of their entries, with ours for the same array."""
    by_path: dict[str, list[Entry]] = {}
    for entry in ours.entries:
        by_path.setdefault(posixpath.join(our_path, entry.path).strip("/"), []).append(entry)
    return [
        (other, by_path.get(posixpath.join(their_path, other.path).strip("/"), []))
        for other in theirs.entries
    ]
