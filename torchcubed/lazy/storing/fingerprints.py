"""Telling whether a write is the one that was interrupted, perhaps in another process.

Equal fingerprints mean the same operations on the same stores and the same values in memory.
Whatever can't be compared gives a fingerprint that matches nothing.
"""

import copyreg
import dataclasses
import hashlib
import sysconfig
import uuid
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import networkx as nx
import numpy as np
import torch
import zarr

from torchcubed.chunks.netcdf.arrays import FileArray
from torchcubed.compat.internals import CoreArray, LazyZarrArray, Spec
from torchcubed.compat.stores import address_of
from torchcubed.compat.writes import contents_of, dag_of

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (bool, int, float, complex, bytes, range, slice, type(None), type(...))


def fingerprint(*values: Any) -> str:
    try:
        return _Digests({}).of(values).hex()
    except Exception:  # a user's object may refuse to be taken apart in any way
        return uuid.uuid4().hex


class _Digests:
    def __init__(self, names: dict[str, int]) -> None:
        self._names = names  # Cubed numbers its arrays by how many the process has made before
        self._known: dict[int, tuple[Any, bytes]] = {}

    def of(self, value: Any) -> bytes:
        if isinstance(value, str):
            return repr(self._names.get(value, value)).encode()
        if type(value) in _PLAIN:
            return repr(value).encode()
        if id(value) not in self._known:
            self._known[id(value)] = value, b"a cycle"
            digest = hashlib.sha256(type(value).__name__.encode())
            for part in self._parts(value):
                digest.update(part.data if isinstance(part, _Raw) else self.of(part) + b",")
            self._known[id(value)] = value, digest.digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind in (list, tuple):
            yield from value
        elif kind is dict:
            yield from sorted(self.of(pair) for pair in value.items())
        elif kind in (set, frozenset):
            yield from sorted(map(self.of, value))
        elif issubclass(kind, CoreArray):
            yield dag_of(value)
        elif issubclass(kind, nx.MultiDiGraph):
            names = {name: index for index, name in enumerate(value)}
            yield _Digests(names).of(contents_of(value))
        elif issubclass(kind, zarr.Array | LazyZarrArray):
            session = getattr(value.store, "session", None)
            yield address_of(value) or getattr(session, "snapshot_id", id(value.store))
            yield value.path if session or not address_of(value) else None
        elif kind in (np.ndarray, np.memmap):
            yield from (str(value.dtype), value.shape)
            yield from _elements(value)
        elif issubclass(kind, torch.Tensor):
            flat = value.detach().cpu().contiguous().reshape(-1)
            yield from (str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy())
        elif kind is FunctionType:
            yield from _of_function(value)
        elif kind is CodeType:
            yield from (value.co_code, value.co_consts, value.co_names)
        elif issubclass(kind, ModuleType | type):
            yield from (getattr(value, "__module__", None), value.__name__)
        elif kind is FileArray:  # its file's times change if the write is to that file
            yield value.library
        elif kind.__name__ == "CachingFileManager":  # xarray's, which has a random name
            yield from (value._args, value._kwargs)
        elif issubclass(kind, Spec) or kind.__name__.lower().endswith("lock"):
            return
        elif dataclasses.is_dataclass(value):
            yield from (getattr(value, field.name) for field in dataclasses.fields(value))
        else:
            reduce = copyreg.dispatch_table.get(kind)
            parts = reduce(value) if reduce else value.__reduce_ex__(4)
            for part in [parts] if isinstance(parts, str) else parts:
                yield list(part) if isinstance(part, Iterator) else part


@dataclasses.dataclass
class _Raw:
    data: Any


def _elements(array: np.ndarray) -> Iterator[Any]:
    if array.dtype.hasobject:
        yield array.tolist()
        return
    # In pieces, so that a strided or broadcast array is not copied whole.
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    pieces: Any = np.nditer(array, flags, order="C", buffersize=1 << 18)
    yield from (_Raw(piece.tobytes()) for piece in pieces)


def _of_function(function: FunctionType) -> Iterator[Any]:
    code = function.__code__
    yield from (function.__qualname__, code, function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable was never assigned
            yield None
    is_ours = (function.__module__ or "").startswith("torchcubed.")
    if not is_ours and not code.co_filename.startswith(_LIBRARIES):
        yield [function.__globals__.get(name) for name in _names_in(code)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
