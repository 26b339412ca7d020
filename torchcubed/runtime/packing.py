"""A step's work as executors carry it: as it is within a process, and as bytes to another one.

Bytes need nothing installed to pass through a scheduler, and let a worker that lacks torchcubed
say so. The work is pickled once for each step, and unpickled once in each worker.
"""

import importlib
import platform
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchcubed.compat.internals import CubedPipeline, Spec
from torchcubed.models.model import Models
from torchcubed.models.shipping import Dispatch, receive
from torchcubed.runtime import ray_gpus


class Packer:
    """Packs the work of one computation."""

    def __init__(self, spec: Spec, ask_for_gpus: ray_gpus.Ask) -> None:
        self._ask_for_gpus = ask_for_gpus
        self.models = Models()
        self.dispatch = Dispatch(spec)

    def pack(
        self, pipeline: CubedPipeline, devices: set[tuple[str, ...]], *, is_kept: bool = True
    ) -> CubedPipeline:
        """The pipeline, ready for any executor.

        With `is_kept`, a worker unpickles the work once, and its tasks share the open stores.
        """
        work = PackedWork(self, pipeline, self._ask_for_gpus(devices), is_kept)
        return replace(pipeline, function=_task_function(), config=work)

    def close(self) -> None:
        self.models.clear()
        self.dispatch.close()


class PackedWork:
    """A step's function and settings. Pickling turns it into plain bytes, made only once."""

    def __init__(
        self, packer: Packer, pipeline: CubedPipeline, gpus: ray_gpus.Request | None, is_kept: bool
    ) -> None:
        self.gpus = gpus
        self._packer = packer
        self._function = pipeline.function
        self._config = pipeline.config
        self._is_kept = is_kept
        self._packed: bytes | None = None

    def run(self, item: Any) -> Any:
        with self._packer.models.in_use():
            return self._function(item, config=self._config)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._packed is None:
            work = self._function, self._config, self.gpus
            self._packed = self._packer.dispatch.send(work, is_kept=self._is_kept)
        return bytes, (self._packed,)


def run_packed(item: Any, packed: bytes) -> Any:
    models, (function, config, gpus) = receive(packed)
    if gpus:
        gpus.use_the_one_given(config.computation)
    try:
        with models.in_use():
            return function(item, config=config)
    finally:
        config.computation.retries.forget()


def _task_function() -> Callable[..., Any]:
    version = sys.modules["torchcubed"].__version__

    # A local function is pickled by value, so this one runs on a worker that lacks torchcubed,
    # and can say so. It must therefore name nothing of torchcubed's.
    def run_task(item: Any, *, config: Any) -> Any:
        if not isinstance(config, bytes):
            return config.run(item)
        worker = f"The worker on {platform.node()} ({sys.executable})"
        remedy = f"Install torchcubed {version} on every worker, with the client's torch and Cubed."
        try:
            installed = importlib.import_module("torchcubed").__version__
            packing = importlib.import_module("torchcubed.runtime.packing")
        except ImportError as error:
            raise ImportError(f"{worker} cannot import torchcubed: {error}. {remedy}") from error
        if installed != version:
            raise ImportError(f"{worker} has torchcubed {installed}. {remedy}")
        return packing.run_packed(item, config)

    return run_task
