"""What a benchmark found: a table, and targets that were met or missed."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from benchmarks import machine

Cell = str | int | float


@dataclass(frozen=True)
class Target:
    measure: str
    value: float
    relation: Literal["at least", "at most"]
    limit: float

    @property
    def met(self) -> bool:
        return self.value >= self.limit if self.relation == "at least" else self.value <= self.limit


@dataclass(frozen=True)
class Results:
    """A NaN stands for a run that failed or wrote wrong values."""

    title: str
    method: str
    header: list[str]
    rows: list[list[Cell]]
    targets: list[Target] = field(default_factory=list)

    @property
    def correct(self) -> bool:
        return not any(_failed(cell) for row in self.rows for cell in row)

    @property
    def passed(self) -> bool:
        return self.correct and all(target.met for target in self.targets)

    def markdown(self) -> str:
        parts = [f"## {self.title}", f"{self.method} {machine.describe()}."]
        parts.append(_table(self.header, self.rows))
        if self.targets:
            rows: list[list[Cell]] = [
                [t.measure, t.value, f"{t.relation} {t.limit:g}", "met" if t.met else "MISSED"]
                for t in self.targets
            ]
            parts.append(_table(["Measure", "Measured", "Target", "Verdict"], rows))
        if not self.correct:
            parts.append("FAILED marks a run that raised an error or wrote wrong values.")
        return "\n\n".join(parts) + "\n"

    def save(self, stem: Path) -> None:
        stem.with_suffix(".md").write_text(self.markdown())
        record = asdict(self) | {"machine": machine.describe(), "passed": self.passed}
        # JSON has no NaN: pass through a parser that turns it into null.
        record = json.loads(json.dumps(record), parse_constant=lambda _: None)
        stem.with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n")


def _failed(cell: Cell) -> bool:
    return isinstance(cell, float) and math.isnan(cell)


def _text(cell: Cell) -> str:
    if isinstance(cell, float):
        return "FAILED" if _failed(cell) else f"{cell:.{3 if abs(cell) < 1 else 2}f}"
    return str(cell)


def _table(header: list[str], rows: list[list[Cell]]) -> str:
    lines = [header, *([_text(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
