"""Sending a model to other processes once, through the intermediate store, not with each task."""

import hashlib
import io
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
import zarr
from cubed.core.array import CoreArray
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from zarr.core.sync import sync

from torchcubed.devices.driver import CPU
from torchcubed.devices.transfers import move
from torchcubed.models.function import TensorFunction
from torchcubed.models.model import Models
from torchcubed.models.structure import Structure

# Anything smaller costs less to send with each task than to store.
_SMALLEST_STORED = 16 << 10
_BYTES_PER_OBJECT = 32 << 20
_MOST_COMPUTATIONS = 4


class _Ticket(NamedTuple):
    """What a task carries in place of a model."""

    digest: str
    source: bytes | tuple[Any, str]  # the pickle itself, or the store and path that hold it


class Dispatch:
    """The client's side, for one computation."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._computation = uuid.uuid4().hex
        self._tickets: dict[int, _Ticket] = {}
        self._stored: list[Any] = []

    def dumps(self, payload: Any) -> bytes:
        """A pickle in which each tensor function is a reference."""

        def reduce(each: TensorFunction) -> Any:
            if id(each.function) not in self._tickets:
                self._tickets[id(each.function)] = self._publish(each.function)
            ticket = self._tickets[id(each.function)]
            return _collect, (self._computation, id(each.function), ticket, each.batch_size)

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, each: Any) -> Any:
                if isinstance(each, TensorFunction):
                    return reduce(each)
                if isinstance(each, CoreArray):  # its own way would rename it, apart from the step
                    return object.__reduce_ex__(each, cloudpickle.DEFAULT_PROTOCOL)
                return super().reducer_override(each)

        Pickler(file := io.BytesIO()).dump((_Arrival(self._computation), payload))
        return file.getvalue()

    def close(self) -> None:
        for array in self._stored:
            with suppress(OSError):  # the result matters more than a leftover in the work directory
                sync(array.store_path.delete_dir())

    def _publish(self, function: Callable[..., Any]) -> _Ticket:
        structure = Structure(function)
        on_host = {key: move(tensor.detach(), CPU) for key, tensor in structure.tensors.items()}
        torch.save(structure.with_tensors(on_host), file := io.BytesIO(), _PICKLE)
        data = np.frombuffer(file.getbuffer(), np.uint8)
        digest = hashlib.sha256(data.data).hexdigest()
        if data.size < _SMALLEST_STORED:
            return _Ticket(digest, data.tobytes())
        path = f"model-{self._computation}-{len(self._stored)}"
        chunks = (min(data.size, _BYTES_PER_OBJECT),)
        array = zarr.create_array(
            self._store, name=path, shape=data.shape, dtype="u1", chunks=chunks, compressors=None
        )
        self._stored.append(array)
        array[:] = data
        return _Ticket(digest, (self._store, path))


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
        self.lock = threading.Lock()


_computations: dict[str, _Computation] = {}
_seen: deque[str] = deque(maxlen=256)
_lock = threading.Lock()


def _computation(name: str) -> _Computation:
    with _lock:
        if name not in _computations:
            # Nobody tells a worker that a computation is over, so a new one drops all the others.
            # Any of those that is still running loads its models again, and is then kept.
            if name not in _seen:
                _seen.append(name)
                _computations.clear()
            elif len(_computations) >= _MOST_COMPUTATIONS:
                del _computations[next(iter(_computations))]
            _computations[name] = _Computation()
        return _computations[name]


class _Arrival(NamedTuple):
    """Unpickles as the worker's `Models` for a computation."""

    computation: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _models_of, (self.computation,)


def _models_of(computation: str) -> Models:
    return _computation(computation).models


def _collect(computation: str, key: int, ticket: _Ticket, batch_size: int | None) -> TensorFunction:
    kept = _computation(computation)
    with kept.lock:
        if key not in kept.functions:
            kept.functions[key] = torch.load(io.BytesIO(_read(ticket)), weights_only=False)
    return TensorFunction(kept.functions[key], batch_size)


def _read(ticket: _Ticket) -> bytes:
    if isinstance(ticket.source, bytes):
        return ticket.source
    store, path = ticket.source
    try:
        data = np.asarray(zarr.open_array(store, path=path, mode="r")[:]).tobytes()
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"this worker cannot find the model's weights in {store}: give the Spec a work_dir "
            "that the client and all the workers can see"
        ) from error
    # A pickle is code, so only the very bytes that the client wrote are loaded.
    if hashlib.sha256(data).hexdigest() != ticket.digest:
        raise OSError(f"the model's weights in {store}/{path} are not those that the client wrote")
    return data
