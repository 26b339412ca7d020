"""The store operations of a Cubed plan: checking them all, and running them as one transaction."""

import uuid
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import networkx as nx
import numpy as np
import zarr

from torchcubed.chunks.draft_store import DraftStore
from torchcubed.chunks.layout import directory_of, stored_chunks
from torchcubed.compat.internals import Plan
from torchcubed.compat.store_locations import ICECHUNK, Place
from torchcubed.compat.stores import address_of
from torchcubed.compat.writes import inputs_of, noted_writes, part_of
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.storing.changes import Change, Part, destroy
from torchcubed.lazy.storing.fingerprints import fingerprint
from torchcubed.lazy.storing.keys import documents_in
from torchcubed.lazy.storing.targets import (
    REPLACE,
    NewArray,
    arrays_in,
    as_array,
    check_layout,
    configured,
    found_at,
    name_of,
    place_of,
    stored_as,
)
from torchcubed.lazy.storing.transactions import perform
from torchcubed.lazy.storing.writing import Write, written
from torchcubed.plan.grid import Grid

# Runs a plan, or with None the whole one as it was finalized. The flag is `resume`.
Execute = Callable[[Plan | None, bool], None]
# Arrays that are computed again are the same call, even if their functions keep a state.
_fingerprints: WeakKeyDictionary[Write, dict[Any, str]] = WeakKeyDictionary()


def execute_writes(
    plan: Plan, execute: Execute, again: Callable[[Plan], None], *, in_process: bool, resume: bool
) -> None:
    """`again` comes back here, with the operations that read what the first writes have stored."""
    dag, notes = plan.dag, noted_writes(plan.dag)
    by_address = defaultdict(list)
    for write, _, _ in notes.values():
        if address := address_of(write.target):
            by_address[address].append(write)
    for address, writes in by_address.items():
        if len(writes) > 1:
            _check_apart(writes, address, in_process)
    notes = {name: note for name, note in notes.items() if _is_ours_to_journal(note[0])}
    if not notes:
        return execute(None, resume)

    results = {result: name for name in notes for result in dag.succ[name]}
    later = {each for result in results for each in nx.descendants(dag, result)}
    first = {name: note for name, note in notes.items() if name not in later}
    beside = [name for name in plan.array_names if name not in later and name not in results]
    known = _fingerprints.setdefault(next(iter(first.values()))[0], {})

    @cache
    def call() -> str:
        # Results that are not stored can't be computed again once a target has changed.
        if not beside and plan.array_names not in known:
            known[plan.array_names] = fingerprint(dag)
        return known.get(plan.array_names) or uuid.uuid4().hex

    changes: dict[Any, Change] = {}
    parts = {name: _add(changes, write, x, call) for name, (write, x, _) in first.items()}
    is_split = len(first) < len(notes)
    rest = [name for name in plan.array_names if name in later]
    remainder = part_of(plan, rest, done=first) if rest else None
    _check_order(list(changes.values()), remainder, results)
    # What is about to be replaced must not be taken for finished work.
    resumes = resume and not any(write.replaces for write, _, _ in first.values())
    is_whole = False

    def compute(staged: dict[Part, Write]) -> None:
        nonlocal is_whole
        if is_whole := not staged and not is_split:
            return execute(None, resumes)
        direct = [r for r, name in results.items() if name in parts and parts[name] not in staged]
        added = [written(part.source, write) for part, write in staged.items()]
        execute(part_of(plan, [*beside, *direct], added), resumes)

    def afterwards() -> None:
        for name, (write, _, _) in first.items():
            if write.attributes and not parts[name].is_new:
                for array in arrays_in(parts[name].target):
                    array.update_attributes(write.attributes)
        if remainder and not is_whole:
            again(remainder)

    _, x, cubeds = next(iter(first.values()))
    perform(
        list(changes.values()),
        inputs_of(dag),
        x.spec,
        lambda arrays: execute(Plan.arrays_to_plan(*arrays), False),
        resume=resumes,
        compute=compute,
        afterwards=afterwards,
        cubeds=cubeds,
    )


def _is_ours_to_journal(write: Write) -> bool:
    """Whether the target is Zarr's. One of TensorStore, say, has no store to hold a journal."""
    is_zarrs = isinstance(arrays_in(write.target)[0], zarr.Array | NewArray)
    return is_zarrs and write.needs_transaction


def _add(changes: dict[Any, Change], write: Write, x: Lazy, call: Callable[[], str]) -> Part:
    """Add a write to the change of its array, as that is now: perhaps long after planning."""
    target = write.target
    is_planned = isinstance(target, NewArray)
    root = place_of(target.store, target.path) if is_planned else place_of(target, None)
    address = address_of(target)
    key = address if address and address.realm != ICECHUNK else (id(root.store), root.path)
    change = changes.setdefault(key, Change(root, call))
    old_shape: tuple[int, ...] | None = tuple(target.shape)
    if is_planned:
        new, there = target, found_at(target.store, target.path)
        found = as_array(there, new.dtype)
        if found is None or write.replaces:
            change.makes_root, change.replaces = True, there is not None
            draft = DraftStore(root.store, [root.path])
            target, old_shape = new.draft(draft, root), None
            change.documents = documents_in(draft, root)
            change.before = dict.fromkeys(change.documents)
        else:
            _check_same(found, new)
            target = configured(found, new.options)
        new.opened = target
    change.parts.append(Part(x, target, write.region, "", old_shape))
    return change.parts[-1]


def _check_same(found: Any, new: NewArray) -> None:
    if (found.shape, stored_as(found)) != (new.shape, stored_as(new)) or (
        arrays_in(found)[0].dtype != new.example.dtype
    ):
        raise ValueError(
            f"{name_of(found)} has been given another array since this plan was built, "
            f"of shape {found.shape} and dtype {found.dtype}. {REPLACE}"
        )
    check_layout(found, new, new.options)


def _check_order(changes: list[Change], remainder: Plan | None, results: dict[str, str]) -> None:
    if remainder is None:
        return
    dag = remainder.dag.copy()
    dag.remove_nodes_from([name for name in results if name in dag])
    if destroy(changes, inputs_of(dag)):
        raise ValueError(
            "This plan needs an array's old values after it has stored new ones there. "
            "Store the result in a new array instead"
        )


def _check_apart(writes: list[Write], address: Place, in_process: bool) -> None:
    """Several regions of one array may meet in a stored chunk only where writers take locks."""
    target = writes[0].target
    # Icechunk arrays of one name may be in different repositories.
    is_certain = address.realm != ICECHUNK
    if any(write.target.shape != target.shape for write in writes):
        if not is_certain:
            return
        raise ValueError(f"Arrays of different shapes are to be stored in {name_of(target)}")
    bounds = np.array([[(p.start, p.stop) for p in write.region] for write in writes], np.int64)
    bounds = bounds.reshape(len(writes), len(target.shape), 2)
    if _any_overlap(bounds):
        if not is_certain:
            return
        raise ValueError(
            f"Two arrays are to be stored over the same elements of {name_of(target)}. "
            "Give each its own target or region"
        )
    first = arrays_in(target)[0]
    is_even = isinstance(first, zarr.Array) and stored_chunks(first) is not None
    if is_even and (in_process or directory_of(first)):
        return
    grid = Grid.of(stored_as(target), target.shape)
    for axis in range(len(target.shape)):
        edges = grid.edges_along(axis)
        bounds[:, axis, 0] = np.searchsorted(edges, bounds[:, axis, 0], "right") - 1
        bounds[:, axis, 1] = np.searchsorted(edges, bounds[:, axis, 1], "left")
    if _any_overlap(bounds):
        raise ValueError(
            f"Two regions lie in the same chunk or shard of {name_of(target)}, where their "
            "writers can't take turns. Store them in separate calls, or concatenate them first"
        )


def _any_overlap(bounds: np.ndarray) -> bool:
    """Whether any two boxes overlap. Each has a start and a stop on every axis."""
    starts, stops = bounds[..., 0], bounds[..., 1]
    return any(
        ((starts[:box] < stops[box]) & (starts[box] < stops[:box])).all(axis=1).any()
        for box in range(1, len(bounds))
    )
