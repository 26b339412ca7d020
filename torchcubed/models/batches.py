"""Calling a user's function on one batch after another, for `map_batches` and `map_tiles`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed._task import current_task, note_mode, running, span
from torchcubed.devices import dtypes
from torchcubed.devices.buffers import empty_tensor
from torchcubed.devices.driver import CPU
from torchcubed.devices.precision import default_modes
from torchcubed.devices.registry import driver
from torchcubed.devices.torch_internals import tree_map_only
from torchcubed.devices.transfers import move
from torchcubed.kernels import record
from torchcubed.models import tensors
from torchcubed.models.activations import Meter
from torchcubed.models.function import TensorFunction, note_lacking
from torchcubed.models.model import Model, model_of
from torchcubed.models.results import Path, Results, described, flattened, place

Batch = list[Any]  # the function's arguments, which it may write to


class Output(NamedTuple):
    path: Path
    shape: tuple[int, ...]  # of one row
    dtype: np.dtype[Any]


class Batched(NamedTuple):
    """A function, and what it returns for each row of a batch."""

    verb: str
    function: TensorFunction
    autocast: torch.dtype | None
    outputs: tuple[Output, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.verb}({self.function.__name__})"

    def precision(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, self.autocast) if self.autocast else nullcontext()

    def trial(self, model: Model, batch: Batch, watching: AbstractContextManager[Any]) -> Any:
        """The function's result on the CPU, outside any computation."""
        with running(None), model.turn(), ExitStack() as stack:
            stack.enter_context(default_modes())
            stack.enter_context(torch.random.fork_rng(devices=[]))
            function, _ = model.on(CPU, self.function.__name__, casts=True)
            with _uncompiled(model), self.precision(CPU), watching:
                return function(*batch)


class Caller:
    """Calls the function on the batches of one task."""

    def __init__(self, batched: Batched, chunks: Sequence[Any], batches: float) -> None:
        self._batched = batched
        self._batches = batches
        self._model = model_of(batched.function.function)
        self._task = current_task()
        self._home = self._task.device if self._task else CPU
        needed = [dtypes.native(each.dtype) for each in chunks if dtypes.torch_holds(each.dtype)]
        needed += [*self._model.dtypes, *(each.dtype for each in batched.outputs)]
        self.device = record.device_for(batched.function.__name__, self._home, *needed)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
        storage = empty_tensor(shape, dtypes.STORAGE_DTYPES[dtype], self.device)
        return dtypes.to_torch(storage, dtype)

    def chunks(self, outputs: Sequence[torch.Tensor]) -> Any:
        """What the chunk function returns."""
        if self._task:
            arrays: list[Any] = [tensors.as_array(each, self._home) for each in outputs]
        else:
            arrays = list(map(tensors.as_numpy, outputs))
        return tuple(arrays) if len(arrays) > 1 else arrays[0]

    def __call__(
        self, make: Callable[[], Batch], meters: list[Meter] | None = None
    ) -> list[torch.Tensor]:
        """The outputs for a batch, valid until the next call. `meters` gains a measurement."""
        with self._model.turn():
            try:
                found = self._run(make(), self.device, meters)
            except NotImplementedError:
                if self.device == CPU:
                    raise
                note_lacking(self._batched.function.__name__, self.device)
                batch = tree_map_only(torch.Tensor, lambda each: move(each, CPU), make())
                found = self._run(batch, CPU, meters)
            # The next thread to call the model may fill the same buffer.
            found = list(map(tensors.private_copy, found)) if self._model.takes_turns else found
        return [move(each, self.device) for each in found]

    def _run(
        self, batch: Batch, device: torch.device, meters: list[Meter] | None
    ) -> list[torch.Tensor]:
        batched, rows, given = self._batched, len(batch[0]), described(batch)
        function, tiers = self._model.on(device, batched.function.__name__, casts=True)
        try:
            with torch.no_grad(), batched.precision(device):
                if meters is None or driver(device.type).compiler == "device":
                    result = tiers.run(function, batch, {}, self._batches)
                else:
                    note_mode("eager")
                    meters.append(Meter(batch))
                    with span("compute"), _uncompiled(self._model), meters[-1].watching:
                        result = driver(device.type).call(
                            batched.name, lambda: function(*batch), ()
                        )
        except Exception as error:
            error.add_note(f"{batched.name} called the function on {given}")
            raise
        return checked(batched, flattened(result, batched.name), rows, given)


def checked(batched: Batched, found: Results, rows: int, given: str) -> list[torch.Tensor]:
    """The tensors in the order of the outputs, if they have the shapes and the kinds of those."""
    if found.keys() != {each.path for each in batched.outputs}:
        wanted = [each.path for each in batched.outputs]
        raise ValueError(
            f"{batched.name} returned tensors at {list(found)} for {given}, where {wanted} were "
            "expected. It must return the same tuple or dict for every batch"
        )
    parts = []
    for path, shape, dtype in batched.outputs:
        part = found[path]
        if rows == 1 and part.shape == tuple(n for n in shape if n != 1):  # after `squeeze()`
            part = part.reshape(1, *shape)
        if part.shape != (rows, *shape) or not torch.can_cast(
            part.dtype, dtypes.TORCH_DTYPES[dtype]
        ):
            raise ValueError(
                f"{batched.name} returned {described([part])}{place(path)} for {given}, where "
                f"{dtype} of shape {(rows, *shape)} was expected. It must return one row for each "
                "row of a batch, and all rows alike"
            )
        parts.append(part)
    return parts


def _uncompiled(model: Model) -> AbstractContextManager[Any]:
    """A compiled graph would hide its tensors from a meter."""
    is_compiled = model.structure.is_compiled
    return torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()
