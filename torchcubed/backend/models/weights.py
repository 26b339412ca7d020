from typing import Any


def weight_bytes(function: Any) -> int:
    return 0
