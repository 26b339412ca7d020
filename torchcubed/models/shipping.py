"""Sending steps and models to other processes once, through the work directory.

A task carries a ticket of bounded size. Its worker keeps what the ticket stood for.
"""

import hashlib
import io
import pickle
import threading
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from zarr.core.sync import sync

from torchcubed.compat.internals import CoreArray, LazyZarrArray, Spec
from torchcubed.compat.stores import work_array
from torchcubed.devices.driver import CPU
from torchcubed.devices.transfers import move
from torchcubed.models.function import TensorFunction
from torchcubed.models.model import Models
from torchcubed.models.structure import Structure

# Anything smaller costs less to send with each task than to store.
_SMALLEST_STORED = 16 << 10
_BYTES_PER_OBJECT = 32 << 20
_MOST_COMPUTATIONS = 4
# A worker is not told when a step is over, so it keeps the latest: one, and more if they are small.
_MOST_STEPS, _MOST_BYTES_OF_STEPS = 8, 16 << 20


class _Ticket(NamedTuple):
    """What a task carries in place of a step or a model."""

    digest: str
    source: bytes | LazyZarrArray  # the pickle itself, or the array that holds it
    nbytes: int


class Dispatch:
    """The client's side, for one computation."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._computation = uuid.uuid4().hex
        self._tickets: dict[int, _Ticket] = {}
        self._stored: list[Any] = []

    def send(self, step: Any, *, is_kept: bool) -> bytes:
        """What `receive` needs. Each tensor function travels apart, as steps may share one."""

        def reduce(each: TensorFunction) -> Any:
            if id(each.function) not in self._tickets:
                self._tickets[id(each.function)] = self._publish("model", _saved(each.function))
            ticket = self._tickets[id(each.function)]
            return _collect, (self._computation, id(each.function), ticket, each.batch_size)

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, each: Any) -> Any:
                if isinstance(each, TensorFunction):
                    return reduce(each)
                if isinstance(each, CoreArray):  # its own way would rename it, apart from the step
                    return object.__reduce_ex__(each, cloudpickle.DEFAULT_PROTOCOL)
                return super().reducer_override(each)

        Pickler(file := io.BytesIO()).dump(step)
        return cloudpickle.dumps((self._computation, self._publish("step", file), is_kept))

    def close(self) -> None:
        for array in self._stored:
            with suppress(OSError):  # the result matters more than a leftover in the work directory
                if hasattr(array, "store_path"):  # TensorStore's arrays have no way to go
                    sync(array.store_path.delete_dir())

    def _publish(self, kind: str, file: io.BytesIO) -> _Ticket:
        data = np.frombuffer(file.getbuffer(), np.uint8)
        digest = hashlib.sha256(data.data).hexdigest()
        if data.size < _SMALLEST_STORED:
            return _Ticket(digest, data.tobytes(), data.size)
        name = f"{kind}-{self._computation}-{len(self._stored)}"
        chunks = (min(data.size, _BYTES_PER_OBJECT),)
        # Made as Cubed makes its own, so that it is reached through the same storage library.
        target = work_array(self._spec, name, data.shape, data.dtype, chunks)
        self._stored.append(array := target.create())
        array[:] = data
        return _Ticket(digest, target, data.size)


def _saved(function: Callable[..., Any]) -> io.BytesIO:
    structure = Structure(function)
    on_host = {key: move(tensor.detach(), CPU) for key, tensor in structure.tensors.items()}
    torch.save(structure.with_tensors(on_host), file := io.BytesIO(), _PICKLE)
    return file


class _ModelPickler(cloudpickle.Pickler):
    def reducer_override(self, each: Any) -> Any:
        if isinstance(each, torch.jit.ScriptModule):
            torch.jit.save(each, file := io.BytesIO())
            return torch.jit.load, (io.BytesIO(file.getvalue()),)
        if isinstance(each, nn.Module) and is_parametrized(each):  # which refuses to be pickled
            return object.__new__, (type(each),), vars(each)
        if isinstance(each, FunctionType):
            # Given a module's name, Dynamo would look for the function's globals in that module.
            scope = each.__globals__
            self.globals_ref.setdefault(
                id(scope), {name: scope.get(name) for name in ("__package__", "__file__")}
            )
        return super().reducer_override(each)


_PICKLE: Any = SimpleNamespace(Pickler=_ModelPickler, dump=cloudpickle.dump, __name__="cloudpickle")


class _Computation:
    """What a worker keeps between the tasks of one computation."""

    def __init__(self) -> None:
        self.models = Models()
        self.functions: dict[int, Callable[..., Any]] = {}
        self.lock = threading.RLock()
        self._steps: dict[str, tuple[Any, int]] = {}  # with their sizes, the latest last

    def step(self, ticket: _Ticket) -> Any:
        with self.lock:
            if ticket.digest not in self._steps:
                self._make_room(ticket.nbytes)
            entry = self._steps.pop(ticket.digest, None)
            self._steps[ticket.digest] = entry or (pickle.loads(_read(ticket)), ticket.nbytes)
            return self._steps[ticket.digest][0]

    def _make_room(self, nbytes: int) -> None:
        while self._steps and (
            len(self._steps) >= _MOST_STEPS
            or nbytes + sum(size for _, size in self._steps.values()) > _MOST_BYTES_OF_STEPS
        ):
            del self._steps[next(iter(self._steps))]


_computations: dict[str, _Computation] = {}
_seen: deque[str] = deque(maxlen=256)
_lock = threading.Lock()


def _computation(name: str) -> _Computation:
    with _lock:
        if name not in _computations:
            # Nobody tells a worker that a computation is over, so a new one drops all the others.
            # Any of those that is still running loads its work again, and is then kept.
            if name not in _seen:
                _seen.append(name)
                _computations.clear()
            elif len(_computations) >= _MOST_COMPUTATIONS:
                del _computations[next(iter(_computations))]
            _computations[name] = _Computation()
        return _computations[name]


def receive(sent: bytes) -> tuple[Models, Any]:
    """The worker's models for the computation, and the step that `Dispatch.send` was given."""
    computation, ticket, is_kept = pickle.loads(sent)
    kept = _computation(computation)
    return kept.models, kept.step(ticket) if is_kept else pickle.loads(_read(ticket))


def _collect(computation: str, key: int, ticket: _Ticket, batch_size: int | None) -> TensorFunction:
    kept = _computation(computation)
    with kept.lock:
        if key not in kept.functions:
            kept.functions[key] = torch.load(io.BytesIO(_read(ticket)), weights_only=False)
    return TensorFunction(kept.functions[key], batch_size)


def _read(ticket: _Ticket) -> bytes | memoryview:
    if isinstance(ticket.source, bytes):
        return ticket.source
    where = f"{ticket.source.store}/{ticket.source.path}"
    try:
        array = ticket.source.open()
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"this worker cannot find {where}, which holds its work or a model's weights: give "
            "the Spec a work_dir that the client and all the workers can see"
        ) from error
    damaged = OSError(f"the bytes in {where} are not those that the client wrote")
    try:
        data = np.ascontiguousarray(array[:]).data
    except RuntimeError as error:  # from the codec
        raise damaged from error
    # A pickle is code, so only the very bytes that the client wrote are loaded.
    if hashlib.sha256(data).hexdigest() != ticket.digest:
        raise damaged
    return data
