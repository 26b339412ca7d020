"""Reading Cubed's DAG into arrays and operations."""

import copy
from dataclasses import dataclass
from functools import cache
from typing import Any

import networkx as nx
import numpy as np
import zarr

from torchcubed.chunks.layout import read_lengths
from torchcubed.chunks.stored import StoredArray
from torchcubed.compat import functions
from torchcubed.compat.internals import (
    LazyZarrArray,
    Spec,
    VirtualArray,
    config,
    intermediate_store,
    spec_from_config,
)
from torchcubed.compat.stores import SlottedArray, work_array
from torchcubed.devices.dtypes import native
from torchcubed.plan.grid import Grid
from torchcubed.plan.operations import function_of, read_op
from torchcubed.plan.options import Options
from torchcubed.plan.reads import Form
from torchcubed.plan.steps import Op, Role, Variable


@dataclass(frozen=True)
class Dataflow:
    variables: dict[str, Variable]
    ops: list[Op]  # each after its inputs
    spec: Spec
    tag: str = ""  # ends the path of each temporary

    def temporary(self, name: str, dtype: np.dtype[Any], grid: Grid) -> Variable:
        """A new intermediate array, for a pass that puts an operation of its own in the plan."""
        shape = tuple(edges[-1] for edges in grid.edges)
        target = work_array(self.spec, name + self.tag, shape, dtype, grid.largest)
        if not grid.is_regular:  # as when a region begins inside a chunk
            target = SlottedArray.made_of(target, grid)
        self.variables[name] = Variable(name, target, dtype, grid, Role.INTERMEDIATE)
        return self.variables[name]


def read_dataflow(
    dag: nx.MultiDiGraph,
    requested: tuple[str, ...],
    spec: Spec,
    devices: dict[str, tuple[str, ...]],
) -> Dataflow:
    grid_of = cache(Grid.of)

    def grid(target: Any, lengths: Any) -> Grid:
        is_slotted = isinstance(target, SlottedArray)
        return target.grid if is_slotted else grid_of(lengths, tuple(target.shape))

    nodes = [(name, dag.nodes[name]) for name in nx.topological_sort(dag)]
    targets = {name: node["target"] for name, node in nodes if node.get("type") == "array"}
    grids = {name: grid(each, read_lengths(each)) for name, each in targets.items()}
    ops = []
    for name, node in nodes:
        if "primitive_op" in node:
            blockwise = node["pipeline"].config
            written = {n: grid(p.array, p.chunks) for n, p in blockwise.writes_map.items()}
            side_inputs = tuple(sorted(dag.pred[name].keys() - blockwise.reads_map.keys()))
            ops.append(read_op(node, written, grids, devices, side_inputs))

    read_afterwards = {*requested, *(name for op in ops for name in op.side_inputs)}
    in_blocks = {read.name for op in ops for read in op.reads if read.form is Form.BLOCK}
    work_stores = [intermediate_store(spec), intermediate_store(spec_from_config(config))]
    variables = {}
    for name, target in targets.items():
        role = _role(name, target, name in read_afterwards, work_stores)
        if role is Role.INTERMEDIATE and target.store is not work_stores[0]:
            # An array made with no Spec may be in a directory that the workers cannot see.
            target = copy.copy(target)
            target.store = work_stores[0]
        is_zarr = name in in_blocks and isinstance(target, zarr.Array)
        is_sliceable = role is Role.VIRTUAL or (is_zarr and _is_raw(StoredArray(target)))
        dtype = native(np.dtype(target.dtype))
        variables[name] = Variable(name, target, dtype, grids[name], role, is_sliceable)
    return Dataflow(variables, ops, spec)


def array_devices(dag: nx.MultiDiGraph, options: Options) -> dict[str, tuple[str, ...]]:
    """Where each array is computed: where `to_device` put it, or else where its inputs are."""
    placed: dict[str, tuple[str, ...]] = {}
    for name in nx.topological_sort(dag):
        node = dag.nodes[name]
        if node.get("type") != "op":
            continue
        # Scalars and other virtual arrays follow the rest.
        sources = [
            s for s in dag.pred[name] if not isinstance(dag.nodes[s]["target"], VirtualArray)
        ]
        devices = min(
            (placed[source] for source in sources),
            key=lambda names: (names == ("cpu",), names == options.device),
            default=options.device,
        )
        if "pipeline" in node:
            function = functions.innermost(function_of(node))
            devices = function.devices if isinstance(function, functions.Move) else devices
        placed.update(dict.fromkeys(dag.succ[name], devices))
    return placed


def _role(name: str, target: Any, read_afterwards: bool, work_stores: list[Any]) -> Role:
    if isinstance(target, VirtualArray):
        return Role.VIRTUAL
    if isinstance(target, LazyZarrArray) and target.path == name and target.store in work_stores:
        return Role.RESULT if read_afterwards else Role.INTERMEDIATE
    return Role.EXTERNAL


def _is_raw(array: StoredArray) -> bool:
    return array.direct and not array.compressed
