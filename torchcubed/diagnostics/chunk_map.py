"""A picture of an array's chunks, whose size does not depend on how many there are."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from torchcubed._task import Chunk, Mode
from torchcubed.diagnostics.markup import FAINT, Markup, note, side_by_side, tag
from torchcubed.diagnostics.wording import counted

# Slowest first. Colours of the Okabe-Ito palette, which colour-blind readers can tell apart.
_HUES: dict[Mode, tuple[int, int]] = {  # with their saturations
    "numpy": (26, 95),
    "eager": (202, 85),
    "compiled": (164, 80),
    "copy": (0, 0),
}
_TURNS: dict[Mode, int] = {"numpy": -26, "eager": 30, "compiled": -60, "copy": 0}
_MOST_COLUMNS, _MOST_ROWS = 40, 25
_WIDTH, _HEIGHT, _LARGEST_CELL = 280, 175, 16  # in pixels


class ModeOnDevice(NamedTuple):
    mode: Mode
    device: str

    def __str__(self) -> str:
        return f"{self.mode} on {self.device}"


Palette = dict[ModeOnDevice, str]


def slowest(modes: Collection[Mode]) -> Mode:
    return next((mode for mode in _HUES if mode in modes), "copy")


def palette(kinds: Collection[ModeOnDevice]) -> Palette:
    """A hue for each mode and a shade for each device, the slowest mode first."""
    devices = sorted({kind.device for kind in kinds}, key=lambda name: (len(name), name))
    colours = {}
    for mode, (hue, saturation) in _HUES.items():
        for index, device in enumerate(devices):
            if (kind := ModeOnDevice(mode, device)) in kinds:
                lightness = 34 + 42 * index // (len(devices) - 1) if len(devices) > 1 else 45
                # Shades alone are too alike once there are more than a few.
                turned = hue + index % 2 * _TURNS[mode] if len(devices) > 2 else hue
                colours[kind] = f"hsl({turned},{saturation}%,{lightness}%)"
    return colours


def legend(colours: Palette) -> Markup:
    swatch = "display:inline-block;width:11px;height:11px;margin-right:5px;background:"
    return side_by_side(
        tag("span", tag("span", style=swatch + colour), str(kind))
        for kind, colour in colours.items()
    )


class _Layout:
    """The last axis with several chunks runs across and the others down. A lone axis wraps."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts = counts
        long = [count for count in counts if count != 1]
        self.total = math.prod(long)
        if len(long) > 1:
            self.line = long[-1]
            lines = self.total // max(self.line, 1)
            self.across = max(math.ceil(self.line / _MOST_COLUMNS), 1)
            self.down = max(math.ceil(lines / _MOST_ROWS), 1)
        else:
            self.across, self.down = max(math.ceil(self.total / _MOST_COLUMNS / _MOST_ROWS), 1), 1
            wrap = _MOST_COLUMNS if self.total > 200 else _MOST_COLUMNS // 2
            self.line = min(self.total, wrap * self.across)
            lines = math.ceil(self.total / max(self.line, 1))
        self.columns = math.ceil(self.line / self.across)
        self.rows = math.ceil(lines / self.down)

    def cell(self, position: int) -> tuple[int, int]:
        row, column = divmod(position, self.line)
        return row // self.down, column // self.across

    def cells(self) -> Iterable[tuple[int, int]]:
        everywhere = itertools.product(range(self.rows), range(self.columns))
        return [
            (r, c)
            for r, c in everywhere
            if r * self.down * self.line + c * self.across < self.total
        ]


def of_chunks(chunks: Sequence[Chunk], planned: Sequence[range], colours: Palette) -> Markup:
    """A square that stands for several chunks shows the slowest, so one fallback is not lost."""
    corners = [[axis[end] for axis in planned] for end in (0, -1)] if planned else []
    indices = zip(*corners, *(chunk.coords for chunk in chunks), strict=True)
    tasks = [range(min(along), max(along) + 1) for along in indices]
    layout = _Layout([len(axis) for axis in tasks])
    ranks = {mode: rank for rank, mode in enumerate(_HUES)}
    # Among equals it shows one by lot, so that devices that take turns all appear.
    lot = random.Random(0).random
    best: dict[tuple[int, int], tuple[int, float, Mode, str]] = {}
    for _, coords, device, mode in chunks:
        position = 0
        for index, axis in zip(coords, tasks, strict=True):
            position = position * len(axis) + index - axis.start
        cell, candidate = layout.cell(position), (ranks[mode], lot(), mode, device)
        if cell not in best or candidate < best[cell]:
            best[cell] = candidate
    return _drawn(layout, {cell: ModeOnDevice(*shown[2:]) for cell, shown in best.items()}, colours)


def of_one_kind(counts: Sequence[int], kind: ModeOnDevice, colours: Palette) -> Markup:
    layout = _Layout(counts)
    return _drawn(layout, dict.fromkeys(layout.cells(), kind), colours)


def _drawn(layout: _Layout, kinds: dict[tuple[int, int], ModeOnDevice], colours: Palette) -> Markup:
    # A row of like squares is one dashed line.
    lines: dict[ModeOnDevice | None, list[str]] = defaultdict(list)
    for (row, kind), run in itertools.groupby(layout.cells(), lambda at: (at[0], kinds.get(at))):
        columns = [column for _, column in run]
        lines[kind].append(f"M{columns[0]} {row}.5h{len(columns)}")
    columns_drawn, rows_drawn = max(layout.columns, 1), max(layout.rows, 1)
    cell = min(_LARGEST_CELL, _WIDTH // columns_drawn, _HEIGHT // rows_drawn)
    filled = f"{1 - 1 / cell:.4f}"
    picture = tag(
        "svg",
        *(
            tag(
                "path",
                tag("title", str(kind or "not computed")),
                d="".join(path),
                stroke=colours[kind] if kind else FAINT,
            )
            for kind, path in lines.items()
        ),
        # Half a pixel down, which puts the edges of the lines on whole pixels.
        viewBox=f"0 {0.5 / cell:.4f} {columns_drawn} {rows_drawn}",
        width=cell * columns_drawn,
        height=cell * rows_drawn,
        stroke_width=filled,
        stroke_dasharray=f"{filled} {1 / cell:.4f}",
        shape_rendering="crispEdges",
        role="img",
        aria_label="chunks: " + ", ".join(str(kind or "not computed") for kind in lines),
        style="display:block;margin:2px 0",
    )
    caption = counted(layout.total, "chunk")
    if sum(count > 1 for count in layout.counts) > 1:
        caption = " \N{MULTIPLICATION SIGN} ".join(f"{n:,}" for n in layout.counts) + " chunks"
    if (merged := layout.across * layout.down) > 1:
        caption += f", up to {merged:,} to a square"
    return tag("div", picture, note(caption))
