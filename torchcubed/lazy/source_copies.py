"""Keeping the values that an array in memory has now, whatever is written to it later.

An array that is used again, or a view of it, gets the earlier copy if its bytes are the same. A
copy that exceeds `allowed_mem` is kept in a file with no name, which goes when its arrays do.
"""

import math
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from torchcubed.compat.internals import Spec, is_local_path

# A smaller array is copied sooner than an earlier copy is found.
_SMALLEST_SHARED = 1 << 16
# Copies are written and compared in pieces of this many bytes.
_PIECE = 1 << 20
# A slice is looked for in this many of the latest copies.
_SEARCHED = 64


class _Region(NamedTuple):
    """The memory that an array covers: its lowest address, and its axes by falling stride."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def is_dense(self) -> bool:
        return self.strides == _dense_strides(self.shape, self.itemsize)


class _File:
    """Bytes on disk. Each reader maps them anew, so that no page stays in the process."""

    def __init__(self, spec: Spec, pieces: Iterator[np.ndarray]) -> None:
        folder = str(spec.work_dir or "").removeprefix("file://")
        folder = folder if folder and is_local_path(folder) else tempfile.gettempdir()
        os.makedirs(folder, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.writelines(piece.data for piece in pieces)
        self._file.flush()

    def mapped(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)


class CopyOnDisk:
    """An array over the bytes of a file. Another process gets its values."""

    def __init__(self, file: _File, like: np.ndarray, offset: int, strides: Any) -> None:
        self._file, self._offset, self._strides = file, offset, strides
        self.shape, self.ndim, self.dtype = like.shape, like.ndim, like.dtype

    def mapped(self) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, self._file.mapped(), self._offset, self._strides)

    def __getitem__(self, key: Any) -> np.ndarray:
        return np.array(self.mapped()[key], order="C")

    def __reduce__(self) -> Any:
        return np.asarray, (self.mapped(),)


_COPIES: weakref.WeakValueDictionary[_Region, Any] = weakref.WeakValueDictionary()
_LOCK = threading.Lock()


def kept(values: np.ndarray, spec: Spec, in_memory: bool = False) -> np.ndarray | CopyOnDisk:
    """An array with these values that no write to `values` changes. A memmap is left on disk."""
    if _is_memmap(values) and not in_memory:
        return values
    values = np.asarray(values)
    unstretched: Any = (*(slice(None) if s else slice(0, 1) for s in values.strides), ...)
    distinct = values[unstretched]
    if distinct.nbytes < _SMALLEST_SHARED or values.dtype.hasobject:
        copy = distinct.copy()
        return copy if copy.shape == values.shape else np.broadcast_to(copy, values.shape)
    axes = [axis for axis, length in enumerate(distinct.shape) if length > 1]
    axes.sort(key=lambda axis: -abs(values.strides[axis]))
    upright = np.flip(distinct, tuple(axis for axis in axes if values.strides[axis] < 0))[...]
    upright = upright.transpose(*axes, *(a for a in range(values.ndim) if a not in axes))
    upright = upright.reshape([values.shape[axis] for axis in axes])
    region = _Region(byte_bounds(upright)[0], upright.shape, upright.strides, values.itemsize)
    for held, offset, steps in _earlier_copies(region, byte_bounds(upright)[1]):
        if not (in_memory and isinstance(held, _File)) and _agree(upright, held, offset, steps):
            break
    else:
        offset, steps = 0, _dense_strides(region.shape, region.itemsize)
        if in_memory or region.nbytes <= spec.allowed_mem:
            held = np.empty(region.nbytes, np.uint8)
            _view(held, upright, offset, steps)[...] = upright
        else:
            held = _File(spec, (_bytes(upright[key]) for key in _pieces(upright)))
        with _LOCK:
            _COPIES[region] = held
    strides = [0] * values.ndim
    for axis, step in zip(axes, steps, strict=True):
        strides[axis] = step if values.strides[axis] > 0 else -step
        offset += 0 if values.strides[axis] > 0 else step * (values.shape[axis] - 1)
    if isinstance(held, _File):
        return CopyOnDisk(held, values, offset, strides)
    return _view(held, values, offset, strides)


def _is_memmap(values: Any) -> bool:
    while isinstance(values.base, np.ndarray):
        values = values.base
    return isinstance(values, np.memmap) and isinstance(values.base, mmap.mmap)


def _earlier_copies(region: _Region, end: int) -> Iterator[tuple[Any, int, tuple[int, ...]]]:
    """Each copy of this memory, with the offset and the strides of the region in it."""
    with _LOCK:
        same, copies = _COPIES.get(region), list(_COPIES.items())[-_SEARCHED:]
    if same is not None:
        yield same, 0, _dense_strides(region.shape, region.itemsize)
    for other, held in reversed(copies):
        is_inside = other.address <= region.address and end <= other.address + other.nbytes
        if is_inside and other.is_dense and held is not same:
            yield held, region.address - other.address, region.strides


def _agree(values: np.ndarray, held: Any, offset: int, strides: Any) -> bool:
    """Whether a copy still has the bytes of `values`. So NaN equals NaN, and 0.0 is not -0.0."""
    return all(
        np.array_equal(_bytes(values[key]), _bytes(_view(held, values, offset, strides)[key]))
        for key in _pieces(values)
    )


def _view(held: Any, like: np.ndarray, offset: int, strides: Any) -> np.ndarray:
    buffer = held.mapped() if isinstance(held, _File) else held
    return np.ndarray(like.shape, like.dtype, buffer, offset, strides)


def _pieces(values: np.ndarray) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into small parts, in C order."""
    row_bytes = _dense_strides(values.shape, values.itemsize)
    axis = next((axis for axis, size in enumerate(row_bytes) if size <= _PIECE), None)
    if axis is None:
        yield (...,)
        return
    step = _PIECE // row_bytes[axis]
    for outer in np.ndindex(values.shape[:axis]):
        for start in range(0, values.shape[axis], step):
            yield (*outer, slice(start, start + step))


def _bytes(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))
