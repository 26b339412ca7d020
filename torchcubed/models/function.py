"""`tensor_function`: a chunk function made from a function of real tensors."""

import inspect
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import nn

from torchcubed._task import current_task, note_fallback
from torchcubed.array_api.array import Array, node_of
from torchcubed.devices.driver import CPU
from torchcubed.devices.torch_internals import tree_leaves, tree_map_only, write_count
from torchcubed.devices.torch_internals.dynamo import uncompiled_module
from torchcubed.devices.transfers import move
from torchcubed.kernels import record
from torchcubed.kernels.evaluate import evaluate
from torchcubed.models import tensors
from torchcubed.models.model import Model, model_of
from torchcubed.models.references import reachable
from torchcubed.models.structure import Structure

# Tensors that nobody else holds, and whether the function returned a sequence of them.
_Outputs = tuple[list[torch.Tensor], bool]


def tensor_function(f: Callable[..., Any], batch_size: int | None = None) -> "TensorFunction":
    """Make a chunk function of an `nn.Module`, or of any function that takes and returns tensors.

    >>> embed = torchcubed.tensor_function(torch.nn.Linear(8, 3), batch_size=2)
    >>> rows = cubed.ones((8, 8), dtype="float32", chunks=(4, 8), spec=spec)
    >>> cubed.map_blocks(embed, rows, dtype="float32", chunks=(4, 3)).compute().shape
    (8, 3)

    It also serves `map_overlap`, `apply_gufunc` and xarray's `apply_ufunc`. Chunks arrive as
    tensors on their device. Modules, those that a function refers to as well, run there in eval
    mode with gradients off, and the caller's are left as they are. `batch_size` splits the
    positional arguments along their first axis.
    """
    if isinstance(f, TensorFunction):
        return tensor_function(f.function, f.batch_size if batch_size is None else batch_size)
    if not callable(f) or isinstance(f, type):
        raise TypeError(f"tensor_function takes a function or an nn.Module instance, not {f!r}")
    if batch_size is not None:
        if isinstance(batch_size, bool) or not isinstance(batch_size, Integral):
            raise TypeError(f"batch_size={batch_size!r} must be an integer or None")
        if batch_size < 1:
            raise ValueError(f"batch_size={batch_size} must be at least 1, or None for no batches")
        batch_size = int(batch_size)
    return TensorFunction(f, batch_size)


class TensorFunction:
    # With no `__dict__`, a search for a function's modules stops at one of these.
    __slots__ = ("batch_size", "function")

    def __init__(self, function: Callable[..., Any], batch_size: int | None) -> None:
        self.function = function
        self.batch_size = batch_size

    @property
    def __name__(self) -> str:
        inner = self.function.func if isinstance(self.function, partial) else self.function
        inner = uncompiled_module(inner) if isinstance(inner, nn.Module) else inner
        return str(getattr(inner, "__name__", type(inner).__name__))

    @property
    def __signature__(self) -> inspect.Signature | None:
        """The wrapped function's signature, in which Cubed looks for `block_id`."""
        inner = self.function.forward if isinstance(self.function, nn.Module) else self.function
        try:
            return inspect.signature(inner)
        except (TypeError, ValueError):
            return inspect.signature(lambda *args, **kwargs: None)

    def __repr__(self) -> str:
        return f"tensor_function({self.__name__}, batch_size={self.batch_size})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.apply(tensors.shared_tensor, *args, **kwargs)

    def apply(self, to_tensor: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function. `to_tensor` converts its positional arguments."""
        name, task, model = self.__name__, current_task(), model_of(self.function)
        arrays = [each for each in tree_leaves((args, kwargs)) if isinstance(each, tensors.ARRAYS)]
        needed = [*(tensors.dtype_of(each, name) for each in arrays), *model.dtypes]
        home = task.device if task else tensors.home_of(arrays[0]) if arrays else CPU
        device = record.device_for(name, home, *needed)
        evaluate(node_of(each) for each in arrays if isinstance(each, Array))
        args = tree_map_only(tensors.ARRAYS, partial(to_tensor, device=device), args)
        with model.turn():
            outputs, several = self._run_somewhere(model, device, args, kwargs)

        results: list[Any]
        if arrays and isinstance(arrays[0], torch.Tensor):
            results = outputs
        elif task or any(isinstance(each, Array) for each in arrays):
            results = [tensors.as_array(output, home) for output in outputs]
        else:
            results = [tensors.as_numpy(output) for output in outputs]
        return tuple(results) if several else results[0]

    def _run_somewhere(
        self, model: Model, device: torch.device, args: Any, kwargs: Any
    ) -> _Outputs:
        """Run the model on the device, or on the CPU if the device lacks an operation."""
        own = [each for each in args if tensors.is_private(each)]
        writes = list(map(write_count, own))
        try:
            return self._run(model, device, args, kwargs, set(map(id, own)))
        except NotImplementedError:
            if device == CPU or None in writes or writes != list(map(write_count, own)):
                raise
        args = tree_map_only(torch.Tensor, partial(move, target=CPU), args)
        outputs = self._run(model, CPU, args, kwargs, set())
        note_lacking(self.__name__, device)
        return outputs

    def _run(
        self, model: Model, device: torch.device, args: Any, kwargs: Any, own: set[int]
    ) -> _Outputs:
        """`own` has the `id` of each argument that the function may write to."""
        function, tiers = model.on(device, self.__name__)
        kwargs = tree_map_only(
            tensors.ARRAYS, partial(tensors.shared_tensor, device=device), kwargs
        )
        length = self._length(args)
        size = min(self.batch_size or length, length)

        def writable(argument: Any, rows: slice | None) -> Any:
            if rows and _is_split(argument):
                part = argument[rows].detach()
                return part if id(argument) in own else tensors.private_copy(part)
            if not rows and id(argument) in own:
                return argument
            return tree_map_only(torch.Tensor, tensors.private_copy, argument)

        def call(rows: slice | None) -> _Outputs:
            batch = [writable(each, rows) for each in args]
            keywords = {key: writable(each, None) for key, each in kwargs.items()}
            with model.turn(), torch.no_grad():  # the share of the cores may have grown
                result = tiers.run(function, batch, keywords, length / size)
            return tensors.returned_tensors(result, self.__name__), isinstance(result, tuple | list)

        if size == length:
            outputs, several = call(None)
            # An output may be a view of a weight, or a buffer that the next call will fill.
            kept = [t if tensors.is_private(t) else tensors.private_copy(t) for t in outputs]
            return kept, several
        for start in range(0, length, size):
            rows = slice(start, min(start + size, length))
            parts, several = call(rows)
            if not start:
                outputs = [tensors.empty_like_rows(t, (length, *t.shape[1:])) for t in parts]
            self._fill([output[rows] for output in outputs], parts)
        return outputs, several

    def _length(self, args: tuple[Any, ...]) -> int:
        """The length of the axis that is split into batches, or 1 if there is none."""
        lengths = {len(each) for each in args if self.batch_size and _is_split(each)}
        if len(lengths) > 1:
            raise ValueError(
                f"batch_size splits the arguments of {self.__name__} along their first axes, which "
                f"have the lengths {sorted(lengths)}. Pass by keyword what is not to be split"
            )
        return max([1, *lengths])

    def _fill(self, targets: list[torch.Tensor], parts: list[torch.Tensor]) -> None:
        wanted, given = ([(tuple(t.shape), t.dtype) for t in each] for each in (targets, parts))
        if wanted != given:
            raise ValueError(
                f"With batch_size, {self.__name__} must return one row for each row of a batch, "
                f"and all rows alike. It returned {given} where {wanted} would fit. "
                "Leave batch_size out to give it whole chunks"
            )
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part)


def note_lacking(name: str, device: torch.device) -> None:
    note_fallback(name, f"{device.type} devices lack this operation, so it ran on the CPU")


def _is_split(argument: Any) -> bool:
    """Whether an argument is cut into batches. One of length one is broadcast against each."""
    return isinstance(argument, torch.Tensor) and argument.ndim > 0 and len(argument) != 1


# The memory that the models in a chunk function need.


def weight_bytes(function: Any) -> int:
    found: dict[int, Any] = {}
    pending = [function]
    while pending:
        for each, _ in reachable(pending.pop()):
            if isinstance(each, TensorFunction) and id(each.function) not in found:
                found[id(each.function)] = each.function
                pending.append(each.function)
    return sum(Structure(each).nbytes for each in found.values())
