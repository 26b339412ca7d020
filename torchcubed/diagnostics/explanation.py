"""What a computation would do."""

import itertools
from collections.abc import Iterator
from textwrap import indent
from typing import Any

from torchcubed.diagnostics import outline
from torchcubed.diagnostics.description import StepFacts, describe
from torchcubed.diagnostics.kernel_source import trimmed
from torchcubed.diagnostics.pages import plan_page
from torchcubed.diagnostics.summary import of_fallbacks
from torchcubed.diagnostics.wording import one_line


class Explanation:
    """`repr` gives the steps. `str` adds their graphs and, at the end, the kernels' source."""

    def __init__(self, steps: list[StepFacts]) -> None:
        self._steps = steps

    def __repr__(self) -> str:
        return "\n".join(self._plan(with_graphs=False))

    def __str__(self) -> str:
        return "\n".join([*self._plan(with_graphs=True), *self._sources()])

    def _repr_html_(self) -> str:
        return plan_page(self._steps)

    def _plan(self, *, with_graphs: bool) -> Iterator[str]:
        yield outline.headline(self._steps)
        numbers = itertools.count(1)
        for step in self._steps:
            yield f"\n{one_line(outline.title(step))}"
            for label, text in outline.rows(step):
                yield _row(label, text)
            if step.fallbacks:
                for index, line in enumerate(of_fallbacks(step.fallbacks)):
                    yield _row("" if index else "fallbacks", line)
            for graph in step.graphs:
                yield _row(f"graph {next(numbers)}", graph.decision)
                if with_graphs:
                    yield from (_row("", f"  {line}") for line in graph.text.splitlines())

    def _sources(self) -> Iterator[str]:
        graphs = [graph for step in self._steps for graph in step.graphs]
        shown: dict[str, int] = {}
        for number, graph in enumerate(graphs, 1):
            if module := graph.generate() if graph.generate else graph.source:
                source = trimmed(module)
                if (same := shown.setdefault(source, number)) != number:
                    yield f"\nKernel source of graph {number}: that of graph {same}"
                else:
                    yield f"\nKernel source of graph {number}\n{indent(source, '  ')}"


def explain(*arrays: Any) -> Explanation:
    """The plan without running it: steps, bytes, devices, graphs and kernel source.

    >>> print(torchcubed.explain(cubed.arange(4, chunks=2, spec=spec) * 2))
    torchcubed plan...

    No data is read. Chunk functions, the user's too, are called on chunks of made-up values.
    """
    return Explanation(describe(arrays))


def _row(label: str, text: str) -> str:
    return f"  {label:10} {one_line(text)}"
