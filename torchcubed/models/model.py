"""A tensor function's weights and compiled code in one process, for one computation.

Nothing is kept from one computation to the next, so nothing can be stale.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from torchcubed._task import current_task
from torchcubed.devices.cpu import use_threads
from torchcubed.devices.dtypes import NUMPY_DTYPES
from torchcubed.devices.registry import driver
from torchcubed.devices.transfers import move
from torchcubed.kernels.compiler import COMPILER_LOCK
from torchcubed.kernels.evaluate import take_threads
from torchcubed.models.compilation import Tiers
from torchcubed.models.structure import Structure


class Model:
    """Threads share the parameters on each device. Each has its own modules and buffers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.structure = Structure(function)
        # Hooks hand their values over through state that threads may share. What `torch.compile`
        # returns fails while another thread compiles, and keeps one number of threads.
        self.takes_turns = self.structure.has_hooks or self.structure.is_compiled
        tensors = self.structure.tensors.values()
        self.dtypes = {NUMPY_DTYPES[each.dtype] for each in tensors if each.dtype in NUMPY_DTYPES}
        self._placed: dict[torch.device, tuple[dict[int, torch.Tensor], Tiers]] = {}
        self._replicas: dict[tuple[torch.device, int, bool], Callable[..., Any]] = {}
        self._lock = threading.Lock()

    def on(
        self, device: torch.device, name: str, *, casts: bool = False
    ) -> tuple[Callable[..., Any], Tiers]:
        """This thread's replica of the function, and what runs it. Call it inside `turn`."""
        key = device, 0 if self.takes_turns else threading.get_ident(), casts
        if key not in self._replicas:
            with self._lock, torch.inference_mode(False), torch.no_grad():
                if device not in self._placed:
                    self._placed[device] = self._upload(device), Tiers(name, device, self.structure)
                self._replicas[key] = self.structure.replica(self._placed[device][0], casts=casts)
        return self._replicas[key], self._placed[device][1]

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wraps a call and the copying of its results. A model that runs alone has all cores."""
        if not self.takes_turns:
            take_threads()
            yield
            return
        task = current_task()
        with COMPILER_LOCK:
            take_threads()
            before = use_threads((task and task.all_threads) or torch.get_num_threads())
            try:
                yield
            finally:
                use_threads(before)

    def _upload(self, device: torch.device) -> dict[int, torch.Tensor]:
        tensors = {key: move(tensor, device) for key, tensor in self.structure.tensors.items()}
        driver(device.type).synchronize(device)  # other threads have other streams
        return tensors


class Models:
    """The models of one computation, each set up when a task first calls it."""

    def __init__(self) -> None:
        self._models: dict[int, Model] = {}
        self._lock = threading.Lock()

    def get(self, function: Callable[..., Any]) -> Model:
        with self._lock:
            if id(function) not in self._models:
                self._models[id(function)] = Model(function)
            return self._models[id(function)]

    def clear(self) -> None:
        self._models = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Models | None] = ContextVar("torchcubed_models", default=None)


def model_of(function: Callable[..., Any]) -> Model:
    models = _current.get()
    return models.get(function) if models else Model(function)
