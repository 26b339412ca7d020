"""A tensor function's weights and compiled code in one process, for one computation.

Nothing is kept from one computation to the next, so nothing can be stale.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from torchcubed.devices.dtypes import NUMPY_DTYPES
from torchcubed.devices.registry import driver
from torchcubed.devices.transfers import move
from torchcubed.models.compilation import Tiers
from torchcubed.models.structure import Structure


class Model:
    """Threads share the parameters on each device. Each has its own modules and buffers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._structure = Structure(function)
        tensors = self._structure.tensors.values()
        self.dtypes = {NUMPY_DTYPES[each.dtype] for each in tensors if each.dtype in NUMPY_DTYPES}
        self._placed: dict[torch.device, tuple[dict[int, torch.Tensor], Tiers]] = {}
        self._replicas: dict[tuple[torch.device, int], Callable[..., Any]] = {}
        self._lock = threading.Lock()

    def on(self, device: torch.device, name: str) -> tuple[Callable[..., Any], Tiers]:
        """This thread's replica of the function, and what runs it."""
        key = device, threading.get_ident()
        if key not in self._replicas:
            with self._lock, torch.inference_mode(False), torch.no_grad():
                if device not in self._placed:
                    self._placed[device] = self._upload(device), Tiers(name, device)
                self._replicas[key] = self._structure.replica(self._placed[device][0])
        return self._replicas[key], self._placed[device][1]

    def _upload(self, device: torch.device) -> dict[int, torch.Tensor]:
        tensors = {key: move(tensor, device) for key, tensor in self._structure.tensors.items()}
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
