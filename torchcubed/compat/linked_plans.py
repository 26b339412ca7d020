"""Plans that share their sources' operations, where Cubed's copy the whole DAG at each one."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import networkx as nx
from cubed.core.plan import Plan

from torchcubed.compat.functions import Move, innermost


class LinkedPlan(Plan):
    """One operation, and links to the plans of the arrays that it reads."""

    def __init__(self, own: Plan, sources: Sequence[Any]) -> None:
        """`own` is Cubed's plan of the operation as if it read nothing."""
        self.array_names = own.array_names
        self.nodes = dict(own.dag.nodes(data=True))
        name, self.operation = next(iter(self.nodes.items()))
        self.edges = [*own.dag.edges(), *((x.name, name) for x in sources)]
        self.sources = tuple(x._plan for x in sources)
        config = getattr(self.operation.get("pipeline"), "config", None)
        self.function = innermost(getattr(config, "function", None))
        self.has_moves: bool = isinstance(self.function, Move) or any(map(_moves, self.sources))

    @cached_property
    def dag(self) -> nx.MultiDiGraph:  # type: ignore[override]
        return whole_dag([self])

    def __reduce__(self) -> tuple[Any, ...]:
        # Following the links would recurse as deep as the chain is long.
        return Plan, (whole_dag([self]), self.array_names)


def _moves(plan: Plan) -> bool:
    if isinstance(plan, LinkedPlan):
        return plan.has_moves
    pipelines = (pipeline for _, pipeline in plan.dag.nodes(data="pipeline") if pipeline)
    return any(isinstance(innermost(getattr(p.config, "function", None)), Move) for p in pipelines)


def whole_dag(plans: Sequence[Plan]) -> nx.MultiDiGraph:
    """A new DAG of all that the plans hold, each operation after those that it reads."""
    dag = nx.MultiDiGraph()
    seen: set[int] = set()
    pending = [(plan, False) for plan in reversed(plans)]
    while pending:
        plan, is_ready = pending.pop()
        if is_ready:
            _add(dag, plan)
        elif id(plan) not in seen:
            seen.add(id(plan))
            pending.append((plan, True))
            if "dag" not in vars(plan):
                pending.extend((source, False) for source in reversed(plan.sources))  # type: ignore[attr-defined]
    return dag


def _add(dag: nx.MultiDiGraph, plan: Any) -> None:
    # A DAG that has been handed out counts in place of the links, as Cubed may have edited it.
    if "dag" in vars(plan):
        dag.add_nodes_from(plan.dag.nodes(data=True))
        dag.add_edges_from(plan.dag.edges(keys=True, data=True))
    elif next(iter(plan.nodes)) not in dag:
        dag.add_nodes_from(plan.nodes.items())
        for source, target in plan.edges:
            dag.add_edge(source, target)
