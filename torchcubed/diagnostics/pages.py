"""The HTML forms of a report and of an explanation."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torchcubed._task import Chunk, Fallback, GraphNote
from torchcubed.diagnostics import chunk_map, markup, outline, summary
from torchcubed.diagnostics.chunk_map import ModeOnDevice, Palette
from torchcubed.diagnostics.description import ArrayFacts, StepFacts
from torchcubed.diagnostics.kernel_source import trimmed
from torchcubed.diagnostics.markup import Markup, note, section, tag
from torchcubed.diagnostics.progress import Progress
from torchcubed.diagnostics.summary import remedy
from torchcubed.diagnostics.timeline import Timeline, chart
from torchcubed.diagnostics.wording import counted, duration, first, one_line, rate, size

_MOST_MAPS, _MOST_FALLBACKS, _MOST_STEPS, _MOST_GRAPHS = 18, 20, 30, 10


def report_page(
    headline: str,
    facts: Mapping[str, str],
    chunks: Sequence[Chunk],
    arrays: Mapping[str, ArrayFacts],
    runs: Sequence[Progress],
    timeline: Timeline,
    fallbacks: Sequence[Fallback],
) -> str:
    if not chunks:
        return markup.page(headline)
    return markup.page(
        headline,
        markup.labelled(facts.items()),
        section("Steps", _step_table(runs)) if runs else "",
        section("Chunks", *_maps(chunks, arrays)),
        section("Timeline", chart(timeline)),
        section("Fallbacks", _fallback_table(fallbacks, "times") if fallbacks else "None."),
    )


def plan_page(steps: Sequence[StepFacts]) -> str:
    shown, others = first(steps, _MOST_STEPS, "step")
    kinds = [ModeOnDevice(chunk_map.slowest(step.modes), ", ".join(step.devices)) for step in shown]
    colours = chunk_map.palette(set(kinds))
    starts = itertools.accumulate((len(step.graphs) for step in shown), initial=1)
    return markup.page(
        outline.headline(steps),
        chunk_map.legend(colours),
        note("A step has the colour of the slowest of its sample tasks.") if steps else "",
        *map(_step, shown, kinds, starts, itertools.repeat(colours)),
        *(section(f"{line}, which print() shows") for line in others),
    )


def _step_table(runs: Sequence[Progress]) -> Markup:
    shown, others = summary.slowest_steps(runs, _MOST_STEPS)
    rows = [
        (
            one_line(step.title),
            *map(
                markup.unbroken,
                [
                    summary.chunks_done(step),
                    duration(step.seconds),
                    rate(step.bytes_per_second),
                    "" if step.peak_bytes is None else size(step.peak_bytes),
                ],
            ),
        )
        for step in shown
    ]
    header = ("step", "chunks", "time", "throughput", "peak memory")
    return tag("div", markup.headed(header, rows), *map(note, others))


def _maps(chunks: Sequence[Chunk], arrays: Mapping[str, ArrayFacts]) -> Iterator[Markup]:
    by_array: dict[str, list[Chunk]] = defaultdict(list)
    for chunk in chunks:
        by_array[chunk.array].append(chunk)
    colours = chunk_map.palette(
        {ModeOnDevice(*kind) for kind in {(c.mode, c.device) for c in chunks}}
    )

    def interest(name: str) -> tuple[bool, int]:
        return any(chunk.mode == "numpy" for chunk in by_array[name]), len(by_array[name])

    shown, others = first(sorted(by_array, key=interest, reverse=True), _MOST_MAPS, "array")
    yield chunk_map.legend(colours)
    yield markup.side_by_side(
        _map(members, arrays.get(name), colours)
        for name, members in by_array.items()
        if name in shown
    )
    yield from (note(f"{line}, listed in report.chunks") for line in others)


def _map(chunks: list[Chunk], array: ArrayFacts | None, colours: Palette) -> Markup:
    picture = chunk_map.of_chunks(chunks, array.tasks if array else (), colours)
    title = one_line(array.title if array else chunks[0].array)
    return tag("div", title, picture, title=chunks[0].array, style="max-width:280px")


def _fallback_table(fallbacks: Sequence[Fallback], count_heading: str) -> Markup:
    shown, others = first(fallbacks, _MOST_FALLBACKS, "fallback")
    rows = [
        (
            tag("div", one_line(each.function), style="min-width:9em"),
            f"{each.count:,}",
            one_line(each.reason),
            remedy(each),
        )
        for each in shown
    ]
    header = ("function", count_heading, "reason", "remedy")
    return tag("div", markup.headed(header, rows), *map(note, others))


def _step(step: StepFacts, kind: ModeOnDevice, first_number: int, colours: Palette) -> Markup:
    graphs, others = first(step.graphs, _MOST_GRAPHS, "graph")
    rows = markup.labelled((label, one_line(text)) for label, text in outline.rows(step))
    return section(
        one_line(outline.title(step)),
        markup.side_by_side(
            [
                tag("div", rows, style="flex:1 1 400px"),
                tag("div", chunk_map.of_one_kind(step.grid, kind, colours), style="width:280px"),
            ]
        ),
        _fallback_table(step.fallbacks, "in a task") if step.fallbacks else "",
        *map(_graph, itertools.count(first_number), graphs),
        *map(note, others),
    )


def _graph(number: int, graph: GraphNote) -> Markup:
    parts = [markup.code(graph.text)]
    if graph.source is not None:
        source = trimmed(graph.source)
        lines = counted(len(source.splitlines()), "line")
        parts.append(markup.folded(f"kernel source, {lines}", markup.code(source)))
    elif graph.generate:
        parts.append(note("print() shows the source that its kernel would have."))
    inset = tag("div", *parts, style="margin:0 0 6px 16px")
    return markup.folded(one_line(f"graph {number}, {graph.decision}"), inset)
