"""The chunk files of the benchmark's own Zarr arrays, read and written with nothing in between."""

from pathlib import Path

import numpy as np
import zarr
from numcodecs import Zstd

from benchmarks.workloads import Shape

CODECS = {"raw": None, "zstd": {"name": "zstd", "configuration": {"level": 0, "checksum": False}}}


class ChunkFiles:
    """Only for a format 3 array of whole chunks, with one of `CODECS`."""

    def __init__(self, path: Path) -> None:
        array = zarr.open_array(path, mode="r")
        self.folder = path / "c"
        self.shape, self.chunks, self.dtype = array.shape, array.chunks, array.dtype
        self.indices: list[Shape] = list(np.ndindex(array.cdata_shape))
        self.codec = Zstd(level=0) if array.compressors else None

    def buffer(self) -> np.ndarray:
        return np.empty(self.chunks, self.dtype)

    def region(self, index: Shape) -> tuple[slice, ...]:
        return tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, self.chunks, strict=True))

    def read(self, index: Shape, buffer: np.ndarray) -> np.ndarray:
        with self._path(index).open("rb", buffering=0) as file:
            if self.codec:
                self.codec.decode(file.readall(), out=buffer)
            else:
                file.readinto(buffer.data)
        return buffer

    def write(self, index: Shape, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values, self.dtype)
        path = self._path(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.codec.encode(values) if self.codec else values.data)

    def _path(self, index: Shape) -> Path:
        return self.folder.joinpath(*map(str, index))
