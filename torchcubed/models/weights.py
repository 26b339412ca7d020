"""The memory that the models in a chunk function need."""

from typing import Any

from torchcubed.models.function import TensorFunction
from torchcubed.models.references import reachable
from torchcubed.models.structure import Structure


def weight_bytes(function: Any) -> int:
    found: dict[int, Any] = {}
    pending = [function]
    while pending:
        for each, _ in reachable(pending.pop()):
            if isinstance(each, TensorFunction) and id(each.function) not in found:
                found[id(each.function)] = each.function
                pending.append(each.function)
    return sum(Structure(each).nbytes for each in found.values())
