"""Reading parts of a lazy array again and again, with no result left in the work directory."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import networkx as nx
import numpy as np
import zarr

from torchcubed.compat import functions
from torchcubed.compat.internals import (
    CubedArray,
    Plan,
    VirtualArray,
    create_executor,
    cubed_compute,
    plan_of,
    storage_of,
)
from torchcubed.compat.linked_plans import whole_dag
from torchcubed.compat.stores import show_slotted_grid
from torchcubed.devices.buffers import host_array
from torchcubed.lazy.build import Chunk, Lazy, Shape, grid_of, operation
from torchcubed.lazy.operands import on_host
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.shapes.indexing import get_item
from torchcubed.lazy.storing.persisting import persisted
from torchcubed.plan.dataflow import array_devices, read_dataflow
from torchcubed.plan.grid import Grid, Region
from torchcubed.plan.operations import function_of
from torchcubed.plan.options import Options, options_of
from torchcubed.plan.read_counts import count_reads
from torchcubed.runtime.task.storage import Storage

# A halo in two dimensions reads each chunk this often. More than that is a broadcast.
_MOST_READS = 9


def stored_form(x: Lazy) -> Any:
    """What holds the values of `x`, or None if they must be computed."""
    dag = plan_of(x).dag if "dag" in vars(plan_of(x)) else whole_dag([plan_of(x)])
    node = dag.nodes[next(iter(dag.pred[x.name]))]
    if "primitive_op" not in node:
        return storage_of(x)
    if functions.cubed_name(function := function_of(node)) == "_from_array":
        loaded = functions.loaded_array(function)
        return loaded if isinstance(loaded, np.ndarray | zarr.Array | VirtualArray) else None
    return None


def settled(arrays: Sequence[Lazy]) -> list[Lazy]:
    """The arrays, with whatever many of their chunks depend on, such as a mean, computed now."""
    spec, dag = arrays[0].spec, whole_dag([plan_of(x) for x in arrays])
    names = tuple(x.name for x in arrays)
    flow = read_dataflow(dag, names, spec, array_devices(dag, options_of(spec) or Options()))
    computed = {name: op for op in flow.ops if not op.loads for name in op.outputs}
    states = {n for n, op in computed.items() if op.is_looping and flow.variables[n].dtype.fields}
    needed, shared = set(names), set[str]()
    for op in reversed(flow.ops):
        if not (wanted := needed.intersection(op.outputs) - shared):
            continue
        is_in_stages = op.grids[0] != flow.variables[op.outputs[0]].grid
        # A reduction is kept in its finished form, not as the fields of its state.
        finishes = any(name in states for name in op.inputs)
        if op.is_looping or is_in_stages or finishes:
            shared |= wanted
            continue
        needed.update(op.inputs, op.side_inputs)
        for name, usage in zip(op.inputs, count_reads(op), strict=True):
            # A pure operation on constants is quicker to repeat than to read.
            if name in computed and usage.most > _MOST_READS and _is_costly(computed[name]):
                shared.add(name)
    # Python's objects are stored as text, which only an operation can read back.
    shared = {name for name in shared if flow.variables[name].dtype != object}
    if not shared:
        return list(arrays)
    if not options_of(spec):  # Cubed's own tasks would look for the arrays where they were
        spec = _on_cpu(spec)
    kept = persisted([_array(name, dag, spec) for name in sorted(shared)])
    for name, x in zip(sorted(shared), kept, strict=True):
        # The array keeps its name, by which operations read it, and becomes a source.
        dag.remove_edges_from(list(dag.in_edges(name, keys=True)))
        own = whole_dag([plan_of(x)])
        (source,) = own.pred[x.name]
        node = {k: v for k, v in own.nodes[source].items() if k not in ("pipeline", "primitive_op")}
        dag.add_node(source, **node)
        dag.add_edge(source, name)
        dag.nodes[name]["target"] = stored_form(x)
    return [_array(name, dag, spec) for name in names]


def _on_cpu(spec: Any) -> Any:
    twin = copy.copy(spec)
    twin._torchcubed = replace(options_of(spec) or Options(), device=("cpu",))
    return twin


def _is_costly(op: Any) -> bool:
    return bool(op.inputs) or not op.traits.cheap


def _array(name: str, dag: nx.MultiDiGraph, spec: Any) -> Lazy:
    own = dag.subgraph({name, *nx.ancestors(dag, name)}).copy()
    x = CubedArray(name, dag.nodes[name]["target"], spec, Plan(own, (name,)))
    show_slotted_grid(x)
    return x


class Reader:
    """Reads regions of an array in one process. Threads may share one whose array `is_stored`."""

    def __init__(self, x: Lazy, *, on_cpu: bool) -> None:
        stored = stored_form(x)
        self.is_stored = stored is not None
        self._storage = Storage(stored) if self.is_stored else None
        self._x = x
        if on_cpu and not self.is_stored and options_of(x.spec):
            self._x = _array(x.name, whole_dag([plan_of(x)]), _on_cpu(x.spec))

    def hold(self, whole: np.ndarray) -> None:
        """Read the array into `whole`, and from now on read from that."""
        self.read(tuple(slice(0, n) for n in whole.shape), whole)
        self._storage, self.is_stored = Storage(whole), True

    def read(self, region: Region, out: np.ndarray) -> None:
        if not out.size:
            return
        if self._storage is None:
            self._compute(region, out)
            return
        unused = [out]

        def allocate(shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
            fits = unused and (shape, dtype) == (out.shape, out.dtype) and out.flags.c_contiguous
            return unused.pop() if fits else host_array(shape, dtype)

        found = self._storage.read(region, allocate)
        if found.__array_interface__ != out.__array_interface__:
            out[...] = found

    def _compute(self, region: Region, out: np.ndarray) -> None:
        part = get_item(self._x, region)
        grid = grid_of(part)
        sink = _Sink(grid, out)
        done = operation(
            "ArrayDataset",
            sink,
            Chunk(part, range(part.ndim)),
            shape=grid.counts,
            chunks=(1,) * part.ndim,
            dtype=bool,
            block_id=True,
            by_edges=True,
        )
        cubed_compute(done, executor=create_executor("single-threaded"))
        # A plan has cycles, so it would keep the whole window until the next garbage collection.
        del sink.out


class _Sink:
    """A chunk function that copies its chunk into the reader's memory."""

    def __init__(self, grid: Grid, out: np.ndarray) -> None:
        self._grid, self.out = grid, out

    def __call__(self, chunk: ChunkArray, *, block_id: Shape) -> Any:
        self.out[self._grid.region(block_id)] = on_host(chunk)
        return np.ones((1,) * len(block_id), bool)
