"""Checking all that a computation is about to write, and then clearing what it replaces."""

from collections import defaultdict
from typing import Any

import networkx as nx
import numpy as np
import zarr
from cubed.runtime.types import Callback
from zarr.core.sync import sync

from torchcubed.chunks.layout import directory_of, stored_chunks
from torchcubed.compat.functions import innermost
from torchcubed.compat.places import ICECHUNK, Place
from torchcubed.compat.stores import address_of, may_share_storage
from torchcubed.compat.writes import chunk_functions, inputs_of
from torchcubed.lazy.storing.targets import (
    REPLACE,
    NewArray,
    arrays_in,
    as_array,
    check_layout,
    found_at,
    name_of,
    stored_as,
)
from torchcubed.lazy.storing.writing import Write
from torchcubed.plan.grid import Grid


class Writes:
    """The store operations of one plan."""

    def __init__(self, dag: nx.MultiDiGraph) -> None:
        functions = (getattr(innermost(each), "function", None) for each in chunk_functions(dag))
        self.all = [each for each in functions if isinstance(each, Write)]
        self._inputs = inputs_of(dag) if self.all else []

    def prepare(self, *, in_process: bool, resume: bool) -> Callback:
        """Check every target, and return the callback that readies them. No store is changed."""
        by_address = defaultdict(list)
        for write in self.all:
            if address := address_of(write.target):
                by_address[address].append(write)
        for address, writes in by_address.items():
            if len(writes) > 1:
                _check_apart(writes, address, in_process)
        if resume:
            for address in by_address.keys() & map(address_of, self._inputs):
                raise ValueError(
                    f"resume=True can't tell the old chunks of "
                    f"{name_of(by_address[address][0].target)} from the new, because this "
                    "computation also reads it. Store the result in another array"
                )
        return _Readying([(write, self._checked_target(write)) for write in self.all])

    def _checked_target(self, write: Write) -> Any:
        """What is at the target's place now, which may be long after the plan was built."""
        new = write.target
        if not isinstance(new, NewArray):
            return new
        found = as_array(found_at(new.store, new.path), new.dtype)
        if found is not None and write.replaces:
            if any(may_share_storage(each, found) for each in self._inputs):
                raise ValueError(
                    f"overwrite=True would delete {name_of(found)} before this computation has "
                    "read it. Use compute=True, or torchcubed.persist the arrays that read it first"
                )
        elif found is not None:
            if (found.shape, stored_as(found)) != (new.shape, stored_as(new)) or (
                arrays_in(found)[0].dtype != new.example.dtype
            ):
                raise ValueError(
                    f"{name_of(found)} has been given another array since this plan was built, "
                    f"of shape {found.shape} and dtype {found.dtype}. {REPLACE}"
                )
            check_layout(found, new, new.options)
        return found


class _Readying(Callback):
    """Changes existing arrays only when the computation starts, and so has not been refused."""

    def __init__(self, found: list[tuple[Write, Any]]) -> None:
        self._found = [(write, target) for write, target in found if target is not None]

    def on_compute_start(self, event: Any) -> None:
        for write, target in self._found:
            for array in arrays_in(target):
                if write.replaces:
                    sync(array.store_path.delete_dir())
                elif write.attributes:
                    array.update_attributes(write.attributes)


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
    """Among boxes, each of which has a start and a stop on every axis."""
    starts, stops = bounds[..., 0], bounds[..., 1]
    return any(
        ((starts[:box] < stops[box]) & (starts[box] < stops[:box])).all(axis=1).any()
        for box in range(1, len(bounds))
    )
