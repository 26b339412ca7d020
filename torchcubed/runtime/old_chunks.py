"""Flags that keep `resume=True` from taking a target's old chunks for finished ones.

A flag is a file that stands from the start of a computation until the step that writes the target
has ended, and says whether the target was blank at that start. It is in torchcubed's cache, as the
target must stay plain Zarr, and `work_dir` is freed after a kill.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchcubed.chunks.inventory import is_blank
from torchcubed.compat.stores import address_of
from torchcubed.kernels.archives import directory
from torchcubed.plan.steps import Role, Step
from torchcubed.runtime.resume import stored_arrays

_BLANK = "blank"


class OldChunks:
    """The flags of one computation."""

    def __init__(self, steps: Iterable[Step], *, resume: bool) -> None:
        self._flags = {step.name: _flags_of(step) for step in steps}
        # The arrays whose last write did not finish. With nowhere to keep flags, that is all.
        self.may_be_old: set[str] = set()
        self.begun_blank: set[str] = set()
        flags = (each for of_step in self._flags.values() for each in of_step.items())
        for name, flag in flags if resume else ():
            if flag.exists() or not _is_writable(directory()):
                was_blank = flag.exists() and flag.read_text() == _BLANK
                (self.begun_blank if was_blank else self.may_be_old).add(name)

    def flag(self, steps: Iterable[Step]) -> None:
        """Before any task of these steps runs."""
        for step in steps:
            for name, flag in self._flags[step.name].items():
                if name not in self.begun_blank and _is_writable(directory()):
                    text = _BLANK if _is_blank(step.variables[name].target) else ""
                    with suppress(OSError):  # a full home directory must not stop the job
                        flag.write_text(text)

    def finished(self, steps: Iterable[str]) -> None:
        for step in steps:
            for flag in self._flags.pop(step, {}).values():
                with suppress(OSError):
                    flag.unlink()


def _flags_of(step: Step) -> dict[str, Path]:
    flags = {}
    for name in step.outputs:
        variable = step.variables[name]
        if variable.role is Role.EXTERNAL and (address := address_of(variable.target)):
            # Jobs that write other regions at the same time have flags of their own.
            grid, tasks = step.grid_of(name), step.producers[name].tasks
            region = [
                grid.edges_along(axis)[[chunks.start, chunks.stop]].tolist()
                for axis, chunks in zip(range(len(grid.edges)), tasks, strict=False)
            ]
            digest = hashlib.sha256(repr((address, region)).encode()).hexdigest()[:32]
            flags[name] = directory() / f"writing-{digest}"
    return flags


def _is_blank(target: Any) -> bool:
    """One that does not exist yet is."""
    return all(
        each.store.supports_listing and is_blank(each) for each in stored_arrays(target) or ()
    )


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.path.isdir(folder) and os.access(folder, os.W_OK)
