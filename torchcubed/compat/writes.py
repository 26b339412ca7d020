"""What Cubed's plan of an array reads from outside, and how its operations write."""

from collections.abc import Collection, Sequence
from typing import Any

import networkx as nx
from cubed.core.plan import Plan

from torchcubed.compat.functions import cubed_name, loaded_array
from torchcubed.compat.linked_plans import whole_dag


def chunk_functions(dag: nx.MultiDiGraph) -> list[Any]:
    return [node["pipeline"].config.function for node in dag.nodes.values() if "pipeline" in node]


def inputs_of(dag: nx.MultiDiGraph) -> list[Any]:
    """The arrays and array-like objects that a plan reads and does not compute."""
    given = [
        dag.nodes[array]["target"]
        for name, node in dag.nodes.items()
        if node.get("type") == "op" and "pipeline" not in node
        for array in dag.succ[name]
    ]
    loads = (each for each in chunk_functions(dag) if cubed_name(each) == "_from_array")
    return [*given, *map(loaded_array, loads)]


def inputs_of_arrays(arrays: Sequence[Any]) -> list[Any]:
    return inputs_of(whole_dag([x._plan for x in arrays]))


def dag_of(x: Any) -> nx.MultiDiGraph:
    return x._plan.dag


def note_write(x: Any, note: Any) -> None:
    """Attach a note to the operation that has just built `x`. Tasks never get it."""
    x._plan.operation["write"] = note


def noted_writes(dag: nx.MultiDiGraph) -> dict[str, Any]:
    """The notes that `note_write` attached, by the name of their operation."""
    return {name: note for name, note in dag.nodes(data="write") if note and dag.pred[name]}


def contents_of(dag: nx.MultiDiGraph) -> list[Any]:
    """All that decides a plan's results, node by node."""
    contents: list[Any] = []
    for name, node in dag.nodes.items():
        sources = list(dag.pred[name])
        if "pipeline" in node:
            config = node["pipeline"].config
            contents.append((sources, config.function, config.back_key_function))
        elif (target := node.get("target")) is not None:
            is_given = not any("pipeline" in dag.nodes[each] for each in sources)
            contents.append((sources, target.shape, str(target.dtype), is_given and [target]))
    return contents


def part_of(
    plan: Plan, names: Collection[str], added: Sequence[Any] = (), done: Collection[str] = ()
) -> Plan:
    """A plan for some of its arrays and the `added` ones. What `done` operations made is read."""
    dag = nx.compose_all([plan.dag, *map(dag_of, added)])
    for name in done:
        dag.remove_edges_from(list(dag.in_edges(name, keys=True)))
        del dag.nodes[name]["pipeline"], dag.nodes[name]["primitive_op"]
    wanted = (*names, *(x.name for x in added))
    needed = {each for layer in nx.bfs_layers(dag.reverse(copy=False), wanted) for each in layer}
    needed |= {each for name in needed if "pipeline" in dag.nodes[name] for each in dag.succ[name]}
    dag.remove_nodes_from(set(dag) - needed)
    part = Plan(dag, wanted)
    part._torchcubed = plan._torchcubed  # type: ignore[attr-defined]
    return part


def set_written_chunks(x: Any, chunks: tuple[tuple[int, ...], ...]) -> None:
    """Make the tasks of the operation that has just built `x` write blocks of uneven lengths."""
    dag = dag_of(x)
    (producer,) = dag.pred[x.name]
    dag.nodes[producer]["pipeline"].config.writes_map[x.name].chunks = chunks
