"""Finding the room that an earlier try of an append has made, so that a repeat makes no more.

The append's labels show where that room is, if the store's labels are unique. Otherwise a delayed
append leaves a receipt until it has been computed. No journal is left in either case.
"""

import json
import logging
import posixpath
import weakref
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import zarr
from zarr.storage import StorePath

from torchcubed import lazy
from torchcubed.chunks.draft_store import placed
from torchcubed.chunks.inventory import has_any_chunk
from torchcubed.chunks.layout import config_of
from torchcubed.chunks.unfinished import contains, journals_of
from torchcubed.compat.internals import Spec
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.operands import on_host
from torchcubed.lazy.storing.changes import Change, Part
from torchcubed.lazy.storing.journal import delete_record
from torchcubed.lazy.storing.keys import array_at, put, text_at
from torchcubed.plan.grid import Region

_log = logging.getLogger("torchcubed")
# One key has the state of all the receipts of an array, so that those of a queue go in one step.
_RECEIPTS = "receipts.json"
_WAITING, _BEGUN = "waiting", "begun"
# Kernels and eager torch may round differently, by up to this many times a float's precision.
_ROUNDING = 64

# By array, the receipts of calls that have returned in this process, after which one is no repeat.
_taken: dict[str, set[str]] = {}
_spent: dict[str, set[str]] = {}  # those of them whose appends have been computed
_waiting: weakref.WeakSet["Append"] = weakref.WeakSet()


class Append:
    """One call's append along `dim`. Its receipt is kept in the array at `path`."""

    def __init__(self, change: Change, dim: str, path: str, spec: Spec) -> None:
        self._change, self._dim, self._path, self._spec = change, dim, path, spec
        self._place = change.root / path
        self._receipt: str | None = None
        self.is_repeat = False

    def placed(self, *, is_delayed: bool) -> Change:
        """The change that xarray has drafted, moved into the earlier room if there is one."""
        change = self._change
        grown = {part.path: part for part in change.parts if part.grows}
        if not change.parts:  # the journal of the earlier try has all the values
            self._take(next((name for name, _ in self._receipts()), None))
        if self._path not in grown:
            return change
        own = grown[self._path]
        end = own.region[_axis_of(own)].start
        is_labelled, start = self._by_labels(grown)
        advice = "To replace them, pass region='auto' in place of append_dim"
        if start is None and (start := self._by_receipt(own, end)) is not None:
            advice = f"If this append is another, delete {journals_of(self._place) / _RECEIPTS}"
        if start is None:
            if is_delayed and not is_labelled:
                self._take(f"{change.call()}-{end}")
                self._note(_WAITING)
            return change
        _log.warning("%s has had this append before, so it is not made longer", change.root)
        self.is_repeat = True
        refusal = (
            f"{change.root} has had this append along {self._dim!r} before, from position {start}, "
            f"but holds other values there, so none were written. {advice}"
        )
        parts = [self._moved(p, start, refusal) if p.grows else p for p in change.parts]
        documents = {k: v for k, v in change.documents.items() if posixpath.dirname(k) not in grown}
        before = {key: change.before[key] for key in documents}
        return replace(change, parts=parts, documents=documents, before=before)

    def computed(self, rest: Callable[[], Change]) -> Change:
        """The change that `rest` gives, for a computation that begins now."""
        self._note(_BEGUN)
        return replace(rest(), ended=self._ended)

    def _by_labels(self, grown: dict[str, Part]) -> tuple[bool, int | None]:
        """Whether a repeat could find its room by its labels, and where they are if it is one."""
        labels = grown.get(self._dim)
        if labels is None or labels.is_lazy or len(labels.region) != 1:
            return False, None
        stored = np.asarray(labels.target[: labels.region[0].start])
        new = np.asarray(labels.source).astype(stored.dtype)
        start = int(np.argmax(stored == new[0])) if len(stored) else 0
        are_level = all(p.region[_axis_of(p)].start == len(stored) for p in grown.values())
        # Labels that the store begins with were not appended: they count from the start again.
        if start and are_level and np.array_equal(stored[start : start + len(new)], new):
            return (True, start) if _are_unique(stored) else (False, None)
        return bool(len(stored)) and _are_unique(np.concat([stored, new])), None

    def _by_receipt(self, own: Part, end: int) -> int | None:
        for name, start in self._receipts():
            is_begun = self._states()[name] == _BEGUN
            region = _shifted(own, start)
            is_there = region[_axis_of(own)].stop <= end
            # Without its own values a room is a template, which others may have filled since.
            if is_there and (is_begun or self._is_unwritten(own.target, region)):
                self._take(name)
                return start
            self._remove([name])
        return None

    def _receipts(self) -> list[tuple[str, int]]:
        """Those that other tries of this call have left, each with the start of its room."""
        names = self._states().keys() - _taken.get(str(self._place), set())
        found = ((name, *name.split("-")) for name in names)
        ours = [(name, int(start)) for name, call, start in found if call == self._change.call()]
        return sorted(ours, key=lambda each: each[1])

    def _take(self, receipt: str | None) -> None:
        if receipt is not None:
            self._receipt = receipt
            _taken.setdefault(str(self._place), set()).add(receipt)
            _waiting.add(self)

    def _note(self, state: str) -> None:
        if self._receipt is not None:
            self._save(self._states() | {self._receipt: state})

    def _remove(self, names: Container[str]) -> None:
        self._save({name: state for name, state in self._states().items() if name not in names})

    def _states(self) -> dict[str, str]:
        return json.loads(text_at(journals_of(self._place) / _RECEIPTS) or "{}")

    def _save(self, states: dict[str, str]) -> None:
        if states:
            put(journals_of(self._place) / _RECEIPTS, json.dumps(states))
        else:
            delete_record(self._place, _RECEIPTS)

    def _ended(self, is_finished: bool) -> None:
        """A queue of appends is repeated whole, so their receipts stay until the last has ended."""
        key = str(self._place)
        _waiting.discard(self)
        if not is_finished:  # the calls that follow may be repeats
            _taken.pop(key, None)
            _spent.pop(key, None)
        elif self._receipt is not None:
            _spent.setdefault(key, set()).add(self._receipt)
            if not any(str(each._place) == key for each in _waiting):
                self._remove(spent := _spent.pop(key))
                _taken.get(key, set()).difference_update(spent)

    def _moved(self, part: Part, start: int, refusal: str) -> Part:
        """The part in the earlier room, where it may replace only fill values and its own."""
        part = in_place(self._change.root, replace(part, region=_shifted(part, start)))
        check = partial(_checked, fill=_fill_of(part.target), refusal=refusal)
        if not part.is_lazy:
            check(part.source, part.target[part.region])
        elif has_any_chunk(part.target, part.region):
            x, stored = part.source, self._read(part.target, part.region)
            part.source = pointwise("store", check, x, stored, dtype=x.dtype, scratch=48)
        return part

    def _is_unwritten(self, array: zarr.Array, region: Region) -> bool:
        if not has_any_chunk(array, region):
            return True
        is_fill = partial(_is_same, _fill_of(array))
        return bool(lazy.all(pointwise("store", is_fill, self._read(array, region), dtype=bool)))

    def _read(self, array: zarr.Array, region: Region) -> Any:
        return lazy.from_array(array, array.chunks, spec=self._spec)[region]


def in_place(root: StorePath, part: Part) -> Part:
    """The part as an overwrite of its array as that is now, which later appends may have grown."""
    array = array_at(root / part.path)
    bounds = [(each.start, each.stop) for each in part.region]
    if array is None or not contains([(0, length) for length in array.shape], bounds):
        raise ValueError(
            f"{root / part.path} no longer has the room that to_zarr(compute=False) made or found "
            "for these values. Call to_zarr again"
        )
    target = placed(array, root / part.path, config_of(part.target))
    return replace(part, target=target, old_shape=array.shape)


def _are_unique(labels: np.ndarray) -> bool:
    return bool((labels[1:] > labels[:-1]).all()) or len(np.unique(labels)) == len(labels)


def _axis_of(part: Part) -> int:
    pairs = zip(part.old_shape or (), part.target.shape, strict=True)
    return [old == new for old, new in pairs].index(False)


def _shifted(part: Part, start: int) -> Region:
    region, axis = list(part.region), _axis_of(part)
    region[axis] = slice(start, start + region[axis].stop - region[axis].start)
    return tuple(region)


def _fill_of(array: zarr.Array) -> Any:
    metadata: Any = array.metadata
    return metadata.dtype.default_scalar() if array.fill_value is None else array.fill_value


def _is_same(a: Any, b: Any) -> Any:
    a, b = np.asarray(on_host(a)), np.asarray(on_host(b))
    if b.dtype.kind in "fc":
        return np.isclose(a, b, _ROUNDING * float(np.finfo(b.dtype).eps), 0, equal_nan=True)
    return (a == b) | ((a != a) & (b != b))


def _checked(new: Any, stored: Any, fill: Any, refusal: str) -> Any:
    if not (_is_same(fill, stored) | _is_same(new, stored)).all():
        raise ValueError(refusal)
    return new
