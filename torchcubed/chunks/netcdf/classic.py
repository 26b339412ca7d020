"""Finding a variable in the header of a netCDF-3 file, in any of its three versions."""

import math
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from torchcubed.chunks.netcdf.strided import Strided, dense_strides

MAGIC = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_TYPES = dict(enumerate(["i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"], 1))
_LONGEST_NAME, _MOST_AXES = 1024, 64


def locate(file: BinaryIO, name: str) -> Strided:
    """A header that makes no sense, or that lacks the name, is a LookupError or a ValueError."""
    header = _Header(file)
    records = header.count()
    lengths = [header.count() for _ in header.named_entries()]
    header.skip_attributes()
    variables, record_sizes = {}, []
    for each in header.named_entries():
        shape = [lengths[header.count()] for _ in range(header.count(_MOST_AXES))]
        header.skip_attributes()
        dtype = header.dtype()
        header.count()  # its size, which overflows for a large variable
        variables[each] = shape, dtype, header.offset()
        if shape[:1] == [0]:
            record_sizes.append(math.prod(shape[1:]) * dtype.itemsize)
    shape, dtype, offset = variables[name.encode()]
    strides = dense_strides(shape, dtype.itemsize)
    if shape[:1] == [0]:
        # A record has a row of each such variable. Rows are padded, unless there is only one.
        record = sum(map(_padded, record_sizes)) if len(record_sizes) > 1 else record_sizes[0]
        shape, strides = [records, *shape[1:]], (record, *strides[1:])
    return Strided(tuple(shape), dtype, offset, strides)


def _padded(size: int) -> int:
    return size + -size % 4


class _Header:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = file.seek(0, 2)
        file.seek(0)
        self._version = file.read(4)[3]

    def count(self, most: float = math.inf) -> int:
        if (count := self._integer(8 if self._version == 5 else 4)) > most:
            raise ValueError(f"the header has a count of {count}")
        return count

    def offset(self) -> int:
        return self._integer(4 if self._version == 1 else 8)

    def dtype(self) -> np.dtype:
        return np.dtype(">" + _TYPES[self._integer(4)])

    def named_entries(self) -> Iterator[bytes]:
        """The name of each entry of a list. The caller reads the rest of the entry."""
        self._integer(4)  # which list it is
        for _ in range(self.count(self._size)):
            length = self.count(_LONGEST_NAME)
            yield self._file.read(_padded(length))[:length].rstrip(b"\0")

    def skip_attributes(self) -> None:
        for _ in self.named_entries():
            self._file.seek(_padded(self.dtype().itemsize * self.count(self._size)), 1)

    def _integer(self, size: int) -> int:
        if len(data := self._file.read(size)) < size:
            raise ValueError("the file ends within its header")
        return int.from_bytes(data, "big")
