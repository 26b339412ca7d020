"""Choosing between running a model eagerly and compiling it."""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from torchcubed._task import (
    Compilation,
    GraphNote,
    Task,
    current_task,
    note_fallback,
    note_mode,
    span,
)
from torchcubed.devices.driver import CPU
from torchcubed.devices.registry import driver


class Tiers:
    def __init__(self, name: str, device: torch.device) -> None:
        pass

    def run(self, function: Any, args: Any, kwargs: Any, batches: float) -> Any:
        note_mode("eager")
        with span("compute"):
            return function(*args, **kwargs)
