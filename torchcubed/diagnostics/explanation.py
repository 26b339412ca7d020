"""What a computation would do."""

from dataclasses import dataclass
from typing import Any

from torchcubed.backend.description import StepFacts, describe


@dataclass
class Explanation:
    steps: list[StepFacts]


def explain(*arrays: Any) -> Explanation:
    """The plan without running it: steps, bytes, devices, graphs and kernel source.

    >>> print(torchcubed.explain(y))

    No data is read. Chunk functions, the user's too, are called on chunks of made-up values.
    """
    return Explanation(describe(arrays))
