"""Deleting an array of the work directory once nothing needs it.

Three kinds of holder keep one there: a computation that has yet to read it, the lazy array whose
result it is, and a failed computation that may be resumed. Several can hold it at once, as when two
threads compute arrays that share an intermediate.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from torchcubed.compat.internals import CoreArray, LazyZarrArray, intermediate_store, storage_of
from torchcubed.plan.steps import Role, Step
from torchcubed.runtime import work_dirs
from torchcubed.runtime.event_loops import is_loop_running
from torchcubed.runtime.schedule import Schedule
from torchcubed.runtime.task import storage

_Place = tuple[Hashable, str | None]  # a store, and a path in it
_FOR_RESUMING = "resume"


@dataclass
class _Held:
    holders: set[Hashable] = field(default_factory=set)
    to_delete: LazyZarrArray | None = None  # None until a computation stores the array
    outlasts_process: bool = False


_held: dict[_Place, _Held] = {}
_results: dict[int, _Place] = {}  # by the id of the lazy array
_lock = threading.Lock()
_is_forked = False


def keep_result(array: CoreArray) -> None:
    """Whatever a computation stores for `array` stays as long as that object does."""
    if not isinstance(storage_of(array), LazyZarrArray):
        return
    place, before = _place_of(storage_of(array)), _results.get(id(array))
    _hold(place, id(array))
    _results[id(array)] = place
    if before is None:
        weakref.finalize(array, _result_is_gone, id(array)).atexit = False
    elif before != place:  # an assignment has given the array other values
        _release(before, id(array))


class Scratch:
    """Holds the stored arrays of one computation, each until the last step that uses it ends."""

    def __init__(self, schedule: Schedule, steps: Iterable[Step], unstored: Container[str]) -> None:
        self._schedule = schedule
        ours = _store_key(intermediate_store(schedule.spec))
        self._targets = {
            _place_of(each.target): each.target
            for name, each in schedule.variables.items()
            if name not in unstored
            if each.role is Role.RESULT
            or (each.role is Role.INTERMEDIATE and _store_key(each.target.store) == ours)
        }
        self._users: dict[_Place, set[str]] = {place: set() for place in self._targets}
        self._unended: dict[str, list[_Place]] = {}  # the arrays that each step uses
        for step in steps:
            self._unended[step.name] = self._used_by(step)
            for place in self._unended[step.name]:
                self._users[place].add(step.name)
        # The names in an `intermediate_store` are the same in every run of a program.
        self._is_users_store = schedule.spec.intermediate_store is not None
        self._has_begun = False

    def __enter__(self) -> Self:
        if self._targets:
            work_dirs.sweep(work_dirs.work_dir_of(self._schedule.spec))
        for place in self._targets:
            _hold(place, self).holders.discard(_FOR_RESUMING)
        return self

    def task_ended(self) -> None:
        """Note that the arrays exist, once a task has ended. Until then there is none to delete."""
        if self._has_begun or (self._is_users_store and _is_forked):  # a sibling may read those
            return
        self._has_begun = True
        for place, target in self._targets.items():
            held = _hold(place, self)
            held.to_delete, held.outlasts_process = target, self._is_users_store

    def step_ended(self, step: Step) -> None:
        for place in self._unended.pop(step.name):
            self._users[place].discard(step.name)
            if not self._users[place]:
                _release(place, self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self._keep_for_resuming()
        for place in self._targets:
            _release(place, self)

    def _keep_for_resuming(self) -> None:
        """The outputs of finished steps stay while the program can still resume their plan."""
        for step in self._schedule.steps.values():
            for name in () if step.name in self._unended else step.outputs:
                target = step.variables[name].target
                place = _place_of(target) if isinstance(target, LazyZarrArray) else None
                if place not in self._targets or (held := _held.get(place)) is None:
                    continue
                if self._is_users_store:  # another process can resume from there
                    held.to_delete = None
                elif self in held.holders:
                    held.holders.add(_FOR_RESUMING)
                    built = self._schedule.built.nodes[step.producers[name].origin]["primitive_op"]
                    weakref.finalize(built, _release_soon, place, _FOR_RESUMING).atexit = False

    def _used_by(self, step: Step) -> list[_Place]:
        opened = [self._schedule.variables[name] for op in step.ops for name in op.side_inputs]
        targets = (each.target for each in (*step.variables.values(), *opened))
        places = {_place_of(each) for each in targets if isinstance(each, LazyZarrArray)}
        return list(places & self._targets.keys())


def _place_of(target: LazyZarrArray) -> _Place:
    return _store_key(target.store), target.path


def _store_key(store: Any) -> Hashable:
    return os.fspath(store) if isinstance(store, str | os.PathLike) else id(store)


def _hold(place: _Place, holder: Hashable) -> _Held:
    with _lock:
        held = _held.setdefault(place, _Held())
        held.holders.add(holder)
        return held


def _release(place: _Place, holder: Hashable) -> None:
    with _lock:  # during the deletion too, so that no computation begins to store the array
        if (held := _held.get(place)) is None:
            return
        held.holders.discard(holder)
        if not held.holders:
            del _held[place]
            if held.to_delete is not None:
                storage.delete(held.to_delete)


def _result_is_gone(array_id: int) -> None:
    if place := _results.pop(array_id, None):
        _release_soon(place, array_id)


def _release_soon(place: _Place, holder: Hashable) -> None:
    """Release on another thread: the garbage collector may run under our lock or zarr's loop."""
    if _lock.locked() or is_loop_running():
        threading.Thread(target=_release, args=(place, holder)).start()
    else:
        _release(place, holder)


@atexit.register
def _delete_all() -> None:
    """Clear object stores at exit. Registered after zarr's handler, it runs before zarr stops."""
    for held in list(_held.values()):
        if held.to_delete is not None and not held.outlasts_process:
            storage.delete(held.to_delete)


def _after_fork() -> None:
    """What the parent holds is the parent's to delete."""
    global _lock, _is_forked
    _lock, _is_forked = threading.Lock(), True
    _held.clear()
    _results.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
