"""Reading Cubed's DAG into arrays and operations."""

import copy
import linecache
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np
import zarr
from cubed import config
from cubed.core.plan import intermediate_store
from cubed.primitive.blockwise import BlockwiseSpec, ChunkKeys
from cubed.primitive.types import PrimitiveOperation
from cubed.spec import Spec, spec_from_config
from cubed.storage.virtual import VirtualArray
from cubed.storage.zarr import LazyZarrArray
from cubed.utils import normalize_chunks

from torchcubed.chunks.stored import StoredArray
from torchcubed.compat import functions
from torchcubed.devices.dtypes import native
from torchcubed.models.weights import weight_bytes
from torchcubed.plan.declared import Declared
from torchcubed.plan.grid import Grid
from torchcubed.plan.options import Options
from torchcubed.plan.steps import Fold, Op, Role, Tasks, Variable

_LIBRARIES = {"cubed", "cubed_xarray", "flox", "numpy", "torchcubed", "xarray"}


@dataclass
class Dataflow:
    variables: dict[str, Variable]
    ops: list[Op]  # each after its inputs
    primitives: dict[str, PrimitiveOperation]  # by operation
    # Arrays that an operation's function opens for itself, by operation.
    side_inputs: dict[str, list[str]]


def read_dataflow(
    dag: nx.MultiDiGraph,
    requested: tuple[str, ...],
    spec: Spec,
    devices: dict[str, tuple[str, ...]],
) -> Dataflow:
    flow = Dataflow({}, [], {}, {})
    grids: dict[str, Grid] = {}

    def grid(chunks: Any, shape: tuple[int, ...]) -> Grid:
        key = repr((chunks, shape))
        if key not in grids:
            grids[key] = Grid.of(normalize_chunks(chunks, shape=shape, dtype=np.uint8))
        return grids[key]

    nodes = [(name, dag.nodes[name]) for name in nx.topological_sort(dag)]
    for name, node in nodes:
        if primitive := node.get("primitive_op"):
            blockwise = node["pipeline"].config
            flow.primitives[name] = primitive
            flow.side_inputs[name] = sorted(dag.pred[name].keys() - blockwise.reads_map.keys())
            outputs = tuple(blockwise.writes_map)
            writes = blockwise.writes_map.values()
            flow.ops.append(
                Op(
                    name,
                    _label(node),
                    _users_line(node),
                    blockwise.function,
                    blockwise.back_key_function,
                    tuple((source, source) for source in primitive.source_array_names),
                    outputs,
                    tuple(grid(proxy.chunks, proxy.array.shape) for proxy in writes),
                    _tasks_of(primitive.pipeline.mappable),
                    devices[outputs[0]],
                    Fold(*fold) if (fold := functions.fold_of(blockwise.function)) else None,
                    functions.cubed_name(blockwise.function) == "_from_array",
                    _is_pure(blockwise.function),
                    blockwise.return_writes_stores,
                    weight_bytes(blockwise.function),
                    _selection(blockwise),
                    functions.is_pointwise(blockwise.function),
                )
            )

    read_afterwards = {*requested, *(name for each in flow.side_inputs.values() for name in each)}
    work_stores = [intermediate_store(spec), intermediate_store(spec_from_config(config))]
    for name, node in nodes:
        if node.get("type") == "array":
            target = node["target"]
            role = _role(name, target, name in read_afterwards, work_stores)
            if role is Role.INTERMEDIATE and target.store is not work_stores[0]:
                # Perhaps made with no Spec, in a directory that the workers cannot see.
                target = copy.copy(target)
                target.store = work_stores[0]
            dtype = native(np.dtype(target.dtype))
            read_as = grid(_chunks_of(target), tuple(target.shape))
            flow.variables[name] = Variable(name, target, dtype, read_as, role)
    return flow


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
            function = functions.innermost(node["pipeline"].config.function)
            devices = function.devices if isinstance(function, functions.Move) else devices
        placed.update(dict.fromkeys(dag.succ[name], devices))
    return placed


def _role(name: str, target: Any, read_afterwards: bool, work_stores: list[Any]) -> Role:
    if isinstance(target, VirtualArray):
        return Role.VIRTUAL
    if isinstance(target, LazyZarrArray) and target.path == name and target.store in work_stores:
        return Role.RESULT if read_afterwards else Role.INTERMEDIATE
    return Role.EXTERNAL


def _is_pure(function: Any) -> bool:
    inner = functions.innermost(function)
    return inner.traits.pure if isinstance(inner, Declared) else functions.is_trusted(function)


def _selection(blockwise: BlockwiseSpec) -> Any:
    if functions.cubed_name(blockwise.function) != "_assemble_index_chunk":
        return None
    source = next(iter(blockwise.reads_map.values())).array
    if not isinstance(source, zarr.Array) or StoredArray(source).compressed:
        return None
    return blockwise.function.keywords["selection_function"]  # type: ignore[attr-defined]


def _tasks_of(mappable: Any) -> Tasks:
    if isinstance(mappable, ChunkKeys):
        return tuple(range(len(axis)) for axis in mappable.chunks_normal)
    listed = list(mappable)
    if not listed:
        return (range(0),)
    return tuple(range(min(axis), max(axis) + 1) for axis in zip(*listed, strict=True))


def _chunks_of(target: Any) -> Any:
    try:
        return target.chunks
    except NotImplementedError:  # a rectilinear grid
        return target.read_chunk_sizes


def _label(node: dict[str, Any]) -> str:
    inner = functions.innermost(node["pipeline"].config.function)
    if isinstance(inner, functions.Move):
        return "to_device"
    if isinstance(inner, np.ufunc):
        return inner.__name__
    label = str(node["func_name"])
    if label in ("map_blocks", "apply_gufunc", "blockwise"):
        return f"{label}({getattr(inner, '__name__', type(inner).__name__)})"
    return label


def _users_line(node: dict[str, Any]) -> str:
    for frame in reversed(node.get("stack_summaries") or []):
        module = frame.module or ""
        if module.partition(".")[0] not in _LIBRARIES or module.startswith("cubed.tests"):
            text = linecache.getline(frame.filename, frame.lineno).strip()
            return f"{frame.filename}, line {frame.lineno}" + (f": `{text}`" if text else "")
    return ""
