"""The tensors in what a function returns, which may be nested in tuples, lists and dicts."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from torchcubed.models import tensors

Path = tuple[Any, ...]  # the keys and indices that lead to a tensor
Results = dict[Path, torch.Tensor]


def flattened(result: Any, name: str, path: Path = ()) -> Results:
    if isinstance(result, tensors.ARRAYS):
        tensors.dtype_of(result, name)
        return {path: tensors.shared_tensor(result, tensors.home_of(result))}
    if result is None and path:
        return {}
    if not isinstance(result, Mapping | tuple | list) or not (path or len(result)):
        raise TypeError(
            f"{name} returned {type(result).__name__}{place(path)}, where a tensor is needed, or a "
            "tuple or a dict of tensors. Pick them out, as in lambda x: model(x).logits"
        )
    found: Results = {}
    for key, part in result.items() if isinstance(result, Mapping) else enumerate(result):
        found |= flattened(part, name, (*path, key))
    return found


def nested(example: Any, make: Callable[[Path], Any], path: Path = ()) -> Any:
    """What `make` gives for each tensor of `example`, in dicts and tuples as it has them."""
    if isinstance(example, Mapping):
        return {key: nested(part, make, (*path, key)) for key, part in example.items()}
    if isinstance(example, tuple | list):
        parts = [nested(part, make, (*path, index)) for index, part in enumerate(example)]
        if hasattr(example, "n_fields"):  # as torch.max returns
            return type(example)(parts)
        return getattr(example, "_make", tuple)(parts)
    return None if example is None else make(path)


def stored_dtype(tensor: torch.Tensor) -> np.dtype[Any]:
    """Zarr has no bfloat16, and float32 holds every one exactly."""
    return np.dtype("f4") if tensor.dtype == torch.bfloat16 else tensors.dtype_of(tensor, "")


def place(path: Path) -> str:
    return " at " + "".join(f"[{key!r}]" for key in path) if path else ""


def described(values: Any) -> str:
    """Tensors and lists by their shapes, for an error."""
    return " and ".join(
        f"a list of {len(each)}"
        if isinstance(each, list)
        else f"{str(each.dtype).removeprefix('torch.')} of shape {tuple(each.shape)}"
        for each in values
    )
