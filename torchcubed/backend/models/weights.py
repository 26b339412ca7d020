"""The memory that the models in a chunk function need."""

from typing import Any

from torchcubed.backend.models.function import TensorFunction
from torchcubed.backend.models.references import reachable
from torchcubed.backend.models.structure import Structure


def weight_bytes(function: Any) -> int:
    found = [each.function for each, _ in reachable(function) if isinstance(each, TensorFunction)]
    return sum(Structure(each).nbytes for each in {id(each): each for each in found}.values())
