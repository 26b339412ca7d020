"""The compiled kernels of this process, each found in memory, found on disk or built."""

import threading
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from torchcubed._task import Compilation, current_task, span
from torchcubed.kernels import compiler, disk_cache, wrapper
from torchcubed.kernels.program import Call, Program, Runner
from torchcubed.kernels.signature import Signature

# Another process may have built a kernel since this one last looked.
_SECONDS_BETWEEN_LOOKS = 2


class Kernel(NamedTuple):
    signature: Signature
    source: str
    run: Runner


class Entry:
    """What this process knows about one program on one device."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self.program = program
        self.device = device
        self.untraceable = [each.name for each in program.operations if each.traced is None]
        self.eager_seconds = self.last_seconds = 0.0
        self.failure: str | None = None
        self._kernels: list[Kernel] = []
        self._next_look = 0.0

    def find(self, inputs: Sequence[torch.Tensor]) -> Kernel | None:
        """A kernel that is already built."""
        kernel = self._in_memory(inputs)
        if kernel is None and time.monotonic() >= self._next_look:
            kernel = self._from_disk(inputs)
        return kernel

    def build(self, call: Call) -> Kernel:
        with compiler.COMPILER_LOCK:
            if kernel := self._in_memory(call.inputs):
                return kernel
            key = disk_cache.key_of(self.program, self.device)
            with span("compile"), disk_cache.building(key):
                if kernel := self._from_disk(call.inputs):
                    return kernel
                start = time.perf_counter()
                built = compiler.build(call, self.device)
                kernel = self._load(built, start, trial=call.inputs)
                disk_cache.store(key, built)
                return kernel

    def _in_memory(self, inputs: Sequence[torch.Tensor]) -> Kernel | None:
        return next((each for each in self._kernels if each.signature.accepts(inputs)), None)

    def _from_disk(self, inputs: Sequence[torch.Tensor]) -> Kernel | None:
        start = time.perf_counter()
        for built in disk_cache.find(disk_cache.key_of(self.program, self.device)):
            if built.signature.accepts(inputs):
                try:
                    with compiler.COMPILER_LOCK:
                        return self._in_memory(inputs) or self._load(built, start)
                except Exception:  # built against libraries that this machine lacks, say
                    continue
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        return None

    def _load(
        self, built: compiler.Build, start: float, trial: Sequence[torch.Tensor] | None = None
    ) -> Kernel:
        """A new kernel is tried first, so that one which cannot run counts as a failed build."""
        run, cached = wrapper.load(built.source, built.libraries, self.device), trial is None
        if trial is not None:
            run(trial)
        self._kernels.append(kernel := Kernel(built.signature, built.source, run))
        if task := current_task():
            task.log.compilations.append(Compilation(time.perf_counter() - start, cached))
        return kernel


_entry = lru_cache(maxsize=1024)(Entry)
_creating = threading.Lock()


def entry_for(program: Program, device: torch.device) -> Entry:
    with _creating:
        return _entry(program, device)
