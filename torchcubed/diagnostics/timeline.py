"""How busy the workers were in each phase over time, in a fixed amount of memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import get_args

from torchcubed._task import Phase, Span
from torchcubed.diagnostics.markup import FAINT, Markup, labelled, note, tag
from torchcubed.diagnostics.wording import counted, duration

PHASES: tuple[Phase, ...] = get_args(Phase)
_BINS = 512


class Timeline:
    """The time spent in each phase, in a fixed number of bins.

    The clock stands still between computations. When the bins run out, they double in width.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._origin = self._began = 0.0
        self._width = 1e-5
        self._bins = {phase: [0.0] * _BINS for phase in PHASES}

    def resume(self, now: float) -> None:
        self._origin, self._began = now - self.seconds, now

    def add(self, spans: Sequence[Span], now: float) -> None:
        """Take in the spans of one task, whose result has just arrived."""
        self._reach(now - self._origin)
        threads: dict[str, list[Span]] = {}  # a slow write goes on in a thread of its own
        for span in spans:
            if span.end > span.start:
                threads.setdefault(span.worker, []).append(span)
        pieces = [piece for own in threads.values() for piece in _innermost(own)]
        if not pieces:
            return
        earliest, latest = min(piece[1] for piece in pieces), max(piece[2] for piece in pieces)
        # A worker's clock may be off, but the task ran after the start and before now.
        skew = min(max(latest - now, 0), earliest - self._began)
        self._reach(latest - skew - self._origin)
        for phase, start, end in pieces:
            self._spread(self._bins[phase], start - skew - self._origin, end - skew - self._origin)

    def totals(self) -> dict[Phase, float]:
        """Seconds in each phase, summed over the workers."""
        return {phase: sum(bins) for phase, bins in self._bins.items()}

    def busy(self, phase: Phase) -> list[float]:
        """The mean number of workers in a phase, for equal stretches from start to end."""
        used = self._bins[phase][: int(self.seconds / self._width) + 1]
        return [seconds / self._width for seconds in used]

    def _reach(self, seconds: float) -> None:
        self.seconds = max(self.seconds, seconds)
        while self.seconds >= self._width * _BINS:
            self._width *= 2
            for bins in self._bins.values():
                merged = [a + b for a, b in zip(bins[::2], bins[1::2], strict=True)]
                bins[:] = merged + [0.0] * len(merged)

    def _spread(self, bins: list[float], start: float, end: float) -> None:
        width = self._width
        for index in range(int(start / width), min(int(end / width) + 1, _BINS)):
            bins[index] += max(min(end, (index + 1) * width) - max(start, index * width), 0)


def _innermost(spans: Sequence[Span]) -> Iterator[tuple[Phase, float, float]]:
    """One thread's spans in order, without overlap: a copy inside a read counts as a copy."""
    inside: list[Span] = []
    clock = 0.0
    for span in [*sorted(spans, key=lambda span: (span.start, -span.end)), None]:
        while inside and (span is None or inside[-1].end <= span.start):
            if (ended := inside.pop()).end > clock:
                yield ended.phase, clock, ended.end
                clock = ended.end
        if span is not None:
            if inside:
                yield inside[-1].phase, clock, span.start
            inside.append(span)
            clock = span.start


# A picture of a timeline: one lane for each phase, as high as the number of workers in it.


_COLOURS: dict[Phase, str] = {
    "read": "#8a7fe0",
    "copy": "#999933",
    "compile": "#e69f00",
    "compute": "#3aa6b9",
    "write": "#cc79a7",
}
_LEVELS = 24  # and the height of a lane in pixels


def chart(timeline: Timeline) -> Markup:
    lanes = {phase: timeline.busy(phase) for phase in _COLOURS}
    peak = max(math.ceil(round(max(map(max, lanes.values())), 3)), 1)
    rows: list[tuple[str, str]] = [
        (f"{phase} {duration(total)}" if total else phase, _lane(phase, lanes[phase], peak))
        for phase, total in timeline.totals().items()
    ]
    ticks = [tag("span", duration(timeline.seconds * n / 4) if n else "0") for n in range(5)]
    axis = tag("div", *ticks, style="display:flex;justify-content:space-between;opacity:.75")
    scale = (
        f"A full lane is {counted(peak, 'busy worker')}. The totals are summed over the workers."
    )
    return tag("div", labelled([*rows, ("", axis)]), note(scale))


def _lane(phase: Phase, busy: list[float], peak: float) -> Markup:
    # However little was done, it is at least one pixel high.
    heights = [max(round(_LEVELS * each / peak), each > 0) for each in busy]
    steps = (f"V{_LEVELS - height}h{len(list(run))}" for height, run in itertools.groupby(heights))
    return tag(
        "svg",
        tag("path", d=f"M0 {_LEVELS}{''.join(steps)}V{_LEVELS}z", fill=_COLOURS[phase]),
        viewBox=f"0 0 {len(busy)} {_LEVELS}",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"workers in {phase} over time",
        style=f"display:block;width:100%;height:{_LEVELS}px;background:{FAINT}",
    )
