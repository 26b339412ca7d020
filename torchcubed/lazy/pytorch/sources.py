"""Reading parts of lazy arrays again and again, with one plan and no result left behind."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import networkx as nx
import numpy as np
import zarr

from torchcubed.chunks.regions import Selection, enclosing, select
from torchcubed.compat import functions
from torchcubed.compat.internals import CubedArray, Plan, VirtualArray, plan_of, storage_of
from torchcubed.compat.linked_plans import whole_dag
from torchcubed.compat.stores import show_slotted_grid
from torchcubed.lazy.build import Lazy, chunk_shape, evened
from torchcubed.lazy.dask.recognising import source_repeats
from torchcubed.lazy.storing.persisting import persisted
from torchcubed.plan.dataflow import Dataflow, array_devices, read_dataflow
from torchcubed.plan.operations import function_of
from torchcubed.plan.options import Options, options_of
from torchcubed.plan.planner import plan_steps
from torchcubed.plan.read_counts import count_reads
from torchcubed.plan.steps import Op, Role, Step
from torchcubed.runtime.budget import check_host_fits
from torchcubed.runtime.executors import local_workers
from torchcubed.runtime.on_demand import OnDemand, Wanted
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


class Sources:
    """Arrays to read together. What many chunks depend on, such as a mean, is computed now."""

    def __init__(self, arrays: Sequence[Lazy]) -> None:
        self.names = [x.name for x in arrays]
        self.rows_in_a_chunk = [chunk_shape(x)[0] for x in arrays]
        # By the names of arrays: the Zarr array, or the array in memory, that holds their values.
        self.stored = {x.name: form for x in arrays if (form := stored_form(x)) is not None}
        self.steps: list[Step] = []  # that compute the others
        self.is_serial = False
        if computed := {x.name: x for x in arrays if x.name not in self.stored}:
            self._plan(computed, copy.copy(arrays[0].spec))

    def _plan(self, arrays: dict[str, Lazy], spec: Any) -> None:
        # Arrays with a plain Spec are planned and computed by torchcubed too.
        spec._torchcubed = options = options_of(spec) or Options(device=("cpu",))
        dag = whole_dag([plan_of(x) for x in arrays.values()])
        flow = read_dataflow(dag, tuple(arrays), spec, array_devices(dag, options))
        names = sorted(_shared(flow, set(arrays)))
        kept = persisted([evened(_array(name, dag, spec)) for name in names])
        self.stored |= dict(zip(names, map(stored_form, kept), strict=True))
        if needed := arrays.keys() - self.stored.keys():
            self.steps = plan_steps(_reading(flow, self.stored, needed), options, workers=1).steps
            check_host_fits(self.steps, spec)
            # A Spec that asks for one worker may have functions that are not safe in threads.
            self.is_serial = spec.executor is not None and local_workers(spec.executor, {}) == 1

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))  # a step may call a lambda

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))


def _reading(flow: Dataflow, stored: dict[str, Any], needed: set[str]) -> Dataflow:
    """The operations that make the `needed` arrays, given those that are `stored`."""
    ops, variables, needed = list[Op](), dict(flow.variables), set(needed)
    for op in reversed(flow.ops):
        wanted = needed.intersection(op.outputs)
        if wanted - stored.keys():
            needed.update(op.inputs)
            ops.append(op)
            continue
        for name in wanted:
            variables[name] = replace(variables[name], target=stored[name], role=Role.EXTERNAL)
    return replace(flow, ops=ops[::-1], variables=variables)


def _shared(flow: Dataflow, names: set[str]) -> set[str]:
    """The arrays that are too costly to make again for each part of the named ones."""
    computed = {name: op for op in flow.ops if not op.loads for name in op.outputs}
    states = {n for n, op in computed.items() if op.is_looping and flow.variables[n].dtype.fields}
    needed, shared = set(names), set[str]()
    for op in reversed(flow.ops):
        if not needed.intersection(op.outputs) - shared:
            continue
        is_in_stages = op.grids[0] != flow.variables[op.outputs[0]].grid
        # A reduction is kept in its finished form, not as the fields of its state.
        finishes = any(name in states for name in op.inputs)
        runs_far = op.scan and op.scan.reach is None and op.scan.count > 1
        reads_much = op.is_looping or op.side_inputs or source_repeats(op) > _MOST_READS
        if reads_much or is_in_stages or finishes or runs_far:
            shared.update(op.outputs)
            continue
        needed.update(op.inputs)
        for name, usage in zip(op.inputs, count_reads(op), strict=True):
            # A pure operation on constants is quicker to repeat than to read.
            if name in computed and usage.most > _MOST_READS and _is_costly(computed[name]):
                shared.update(computed[name].outputs)
    # Python's objects and records are stored in forms that only an operation can read back.
    dtypes = {name: flow.variables[name].dtype for name in shared}
    return {name for name, dtype in dtypes.items() if not (dtype.kind == "O" or dtype.fields)}


def _is_costly(op: Op) -> bool:
    return bool(op.inputs) or not op.traits.cheap


def _array(name: str, dag: nx.MultiDiGraph, spec: Any) -> Lazy:
    own = dag.subgraph({name, *nx.ancestors(dag, name)}).copy()
    x = CubedArray(name, dag.nodes[name]["target"], spec, Plan(own, (name,)))
    show_slotted_grid(x)
    return x


class Reader:
    """Reads parts of the sources during one pass. Threads may share one that `takes_threads`."""

    def __init__(self, sources: Sources, *, on_cpu: bool) -> None:
        self._sources, stored = sources, sources.stored
        self._storages = {name: Storage(stored[name]) for name in sources.names if name in stored}
        self._computed = OnDemand(sources.steps, on_cpu=on_cpu)
        self.task_bytes = self._computed.task_bytes
        self.takes_threads = self._computed.on_cpu and not sources.is_serial

    def read(
        self, parts: Sequence[tuple[Selection, np.ndarray]], spare_bytes: int, cores: int
    ) -> None:
        """Fill each array's `out` with its selection, in which only the rows may be listed."""
        sources, wanted = self._sources, []
        for name, rows, (selection, out) in zip(
            sources.names, sources.rows_in_a_chunk, parts, strict=True
        ):
            if not out.size:
                continue
            if name not in self._storages:
                wanted.append(Wanted(name, selection, out))
            elif isinstance(selection[0], slice):
                self._storages[name].read_into(selection, out)
            else:
                _read_rows(self._storages[name], rows, selection, out)
        if wanted:
            self._computed.read(wanted, spare_bytes, cores)

    def close(self) -> None:
        self._computed.close()


def _read_rows(storage: Storage, chunk: int, selection: Selection, out: np.ndarray) -> None:
    """Read chunk by chunk, since the rows may lie far apart."""
    rows, *rest = selection
    cuts = np.flatnonzero(np.diff(rows // chunk)) + 1
    for own, target in zip(np.split(rows, cuts), np.split(out, cuts), strict=True):
        region, within = enclosing((own, *rest))
        target[...] = select(storage.read(region), within)
