"""A picture of a timeline: one lane for each phase, as high as the number of workers in it."""

import itertools
import math

from torchcubed._task import Phase
from torchcubed.diagnostics.markup import FAINT, Markup, labelled, note, tag
from torchcubed.diagnostics.timeline import Timeline
from torchcubed.diagnostics.wording import counted, duration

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
