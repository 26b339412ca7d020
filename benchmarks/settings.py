"""What the command line can change about a benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks.chunk_files import CODECS

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    folder: Path
    scale: float = 1.0
    repeats: int = 2
    codecs: Sequence[str] = tuple(CODECS)
    # Empty for all of them.
    workloads: Sequence[str] = ()
    runners: Sequence[str] = ()
    packings: Sequence[str] = ()

    def pick(self, workloads: dict[str, T]) -> list[T]:
        if unknown := [name for name in self.workloads if name not in workloads]:
            raise SystemExit(f"No workload is called {unknown[0]!r}: use {', '.join(workloads)}")
        return [workloads[name] for name in self.workloads or workloads]
