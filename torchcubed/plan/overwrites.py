"""Plans that store into an array that they also read: no chunk is read after it is replaced."""

import os
from typing import Any

import networkx as nx
import zarr
from cubed.storage.zarr import LazyZarrArray

from torchcubed.compat.functions import loaded_array
from torchcubed.compat.stores import is_local
from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.draft import sample_tasks
from torchcubed.plan.steps import Op, Role, Step


def overwritten_inputs(flow: Dataflow) -> list[tuple[Op, str]]:
    """Each operation that writes over an input, with that input's name."""
    written = {name: op for op in flow.ops for name in op.outputs}
    sources = {name: each.target for name, each in flow.variables.items() if name not in written}
    sources |= {op.outputs[0]: loaded_array(op.function) for op in flow.ops if op.loads}
    places = {name: _place_of(source) for name, source in sources.items()}
    return [
        (op, source)
        for name, op in written.items()
        if flow.variables[name].role is Role.EXTERNAL
        and (target := _place_of(flow.variables[name].target))
        for source, place in places.items()
        if place == target
    ]


def write_last(dag: nx.MultiDiGraph, steps: list[Step], overwrites: list[tuple[Op, str]]) -> bool:
    """Make each overwriting step wait for the other readers. False if that is not enough."""
    for op, source in overwrites:
        writer = next(step for step in steps if op.outputs[0] in step.outputs)
        for reader in (step for step in steps if source in step.variables):
            if reader is not writer:
                dag.add_edge(reader.outputs[0], writer.name)
            elif not _reads_only_its_own_chunk(writer, source, op):
                return False
    return nx.is_directed_acyclic_graph(dag)


def is_safe_to_retry(steps: list[Step], overwrites: list[tuple[Op, str]]) -> bool:
    """Not if a task could replace its own input and then fail to write another output."""
    return not any(
        op.outputs[0] in step.outputs and source in step.variables and len(step.outputs) > 1
        for op, source in overwrites
        for step in steps
    )


def _reads_only_its_own_chunk(step: Step, source: str, op: Op) -> bool:
    return step.variables[source].grid == op.grids[0] and all(
        at == coords
        for coords in sample_tasks(step.tasks)
        for name, at in step.reads(coords)
        if name == source
    )


def _place_of(array: Any) -> str | None:
    if isinstance(array, LazyZarrArray):
        store, path = array.store, array.path or ""
        if is_local(array):
            return os.path.realpath(os.path.join(store, path))
    else:
        while not isinstance(array, zarr.Array):  # xarray wraps it several times
            attributes = getattr(array, "__dict__", {}).keys() | set(_slots(type(array)))
            if (name := next((n for n in ("array", "_array") if n in attributes), None)) is None:
                return None
            array = getattr(array, name, None)
        store, path = array.store, array.path
    if isinstance(store, zarr.storage.LocalStore):
        return os.path.realpath(store.root / path)
    return f"{getattr(store, 'path', store)}".rpartition("://")[2].rstrip("/") + f"/{path}"


def _slots(kind: type) -> list[str]:
    return [name for each in kind.__mro__ for name in vars(each).get("__slots__", ())]
