"""The compiled kernels of this process, each found in memory, found on disk or built."""

import threading
import time
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import torch

from torchcubed._task import Compilation, current_task, span
from torchcubed.devices.driver import CPU
from torchcubed.kernels import build_queue, compiler, disk_cache, inductor_module, masks
from torchcubed.kernels.builder import Order
from torchcubed.kernels.program import Call, Program, Runner
from torchcubed.kernels.signature import Signature

# Another process may have built a kernel since this one last looked.
_SECONDS_BETWEEN_LOOKS = 0.5
# Less eager time than this is not worth a write to the cache.
_LEAST_SECONDS_TO_SAVE = 0.1


class BuilderError(RuntimeError):
    pass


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
        self.eager_seconds = self.last_seconds = 0.0  # in this process, and in its last call
        self.seconds_before = 0.0  # the part of `eager_seconds` in computations that have ended
        self._saved_seconds = 0.0  # the part of it that the cache knows of
        self.failure: str | None = None
        self._kernels: list[Kernel] = []
        self._next_look = 0.0
        self._orders: list[tuple[Signature, Order]] = []
        self._next_reminder: dict[Path, float] = {}

    @cached_property
    def key(self) -> str:
        return disk_cache.key_of(self.program, self.device)

    @cached_property
    def inherited_seconds(self) -> float:
        """How long it ran eagerly in earlier processes."""
        return disk_cache.eager_seconds(self.key)

    def computation_ended(self) -> None:
        self.seconds_before = self.eager_seconds
        if (unsaved := self.eager_seconds - self._saved_seconds) >= _LEAST_SECONDS_TO_SAVE:
            disk_cache.set_eager_seconds(self.key, disk_cache.eager_seconds(self.key) + unsaved)
            self._saved_seconds = self.eager_seconds

    def order(self, call: Call) -> None:
        """Have the builder make its kernel. Raises with the reason once that has failed."""
        fitting = (order for signature, order in self._orders if signature.accepts(call.inputs))
        order = next(fitting, None) or self._new_order(call)
        if (now := time.monotonic()) < self._next_reminder.get(order.archive, now):
            return
        self._next_reminder[order.archive] = now + _SECONDS_BETWEEN_LOOKS
        if (failed := order.archive.with_suffix(".failed")).exists():
            reason = failed.read_text()
            failed.unlink(missing_ok=True)  # a later process tries again, as the cause may be gone
            raise BuilderError(reason)
        disk_cache.make_folder(self.key)  # the cache may have been deleted meanwhile
        build_queue.place(order)

    def _new_order(self, call: Call) -> Order:
        recipe = compiler.Recipe.of(call, self.device)
        archive = disk_cache.archive_path(self.key, recipe.signature)
        order = Order(archive, self.key, cloudpickle.dumps(recipe))
        self._orders.append((recipe.signature, order))
        # Otherwise a script that ends before its builder does would start one on every run.
        disk_cache.set_eager_seconds(self.key, 0)
        self._saved_seconds = self.eager_seconds
        return order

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
            with span("compile"), disk_cache.building(self.key):
                if kernel := self._from_disk(call.inputs):
                    return kernel
                start = time.perf_counter()
                built = compiler.build(call, self.device)
                kernel = self._load(built, start, call.inputs, cached=False)
                disk_cache.store(self.key, built)
                return kernel

    def _in_memory(self, inputs: Sequence[torch.Tensor]) -> Kernel | None:
        return next((each for each in self._kernels if each.signature.accepts(inputs)), None)

    def _from_disk(self, inputs: Sequence[torch.Tensor]) -> Kernel | None:
        start = time.perf_counter()
        for built in disk_cache.find(self.key):
            if built.signature.accepts(inputs):
                try:
                    with compiler.COMPILER_LOCK:
                        return self._in_memory(inputs) or self._load(
                            built, start, inputs, cached=True
                        )
                except Exception:  # built against libraries that this machine lacks, say
                    continue
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        return None

    def _load(
        self, built: compiler.Build, start: float, trial: Sequence[torch.Tensor], *, cached: bool
    ) -> Kernel:
        """A kernel is tried first, so that one which cannot run counts as a failed build."""
        with disk_cache.keeping_binaries(self.device):
            run = inductor_module.load(built.source, built.libraries, self.device)
            run = masks.on_booleans(run, self.program) if self.device == CPU else run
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
