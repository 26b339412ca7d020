"""What Cubed's plan of an array reads from outside, and how its operations write."""

from typing import Any

import networkx as nx

from torchcubed.compat.functions import cubed_name, loaded_array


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


def dag_of(x: Any) -> nx.MultiDiGraph:
    return x._plan.dag


def set_written_chunks(x: Any, chunks: tuple[tuple[int, ...], ...]) -> None:
    """Make the tasks of the operation that has just built `x` write blocks of uneven lengths."""
    dag = dag_of(x)
    (producer,) = dag.pred[x.name]
    dag.nodes[producer]["pipeline"].config.writes_map[x.name].chunks = chunks
