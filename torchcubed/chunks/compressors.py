"""Compressors that decode into given memory, and either fill it exactly or raise ValueError.

numcodecs accepts a stream that is too short for its output, and Blosc reads as far as its header
says, wherever the input ends. So each decoder here checks the sizes itself. A wrong size is
damage. Any other failure is an `UnusualChunkError`, because zarr's codec may yet read the chunk.
"""

import ctypes
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Protocol

import numcodecs
import numpy as np
import zstandard

from torchcubed.chunks.errors import UnusualChunkError
from torchcubed.chunks.files import Bytes
from torchcubed.devices.buffers import host_array

BYTE = np.dtype(np.uint8)

# Streams are handled in pieces that stay in the cache. zlib allocates each of its own afresh.
_ZSTD_PIECE = 2 << 20
_ZLIB_PIECE = 256 << 10
_LARGEST_KEPT_CONTEXT = 8 << 20
_BLOSC_HEADER = struct.Struct("<4xI4xI")
_BLOSC_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}

_this_thread = threading.local()


class Compressor(Protocol):
    def decode(self, source: np.ndarray, out: np.ndarray) -> None: ...

    def encode(self, data: np.ndarray) -> Iterator[Bytes]:
        """Yields pieces, each of which is valid until the next is asked for."""


def check_size(found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(f"it holds {found} bytes where {expected} are expected")


def blosc_decoded_size(source: np.ndarray) -> int:
    """The size that a Blosc header gives for the decoded bytes.

    This also checks that `source` is at least as long as the header says. Some writers pad it.
    """
    if source.size < _BLOSC_HEADER.size:
        raise ValueError("it is shorter than a Blosc header")
    decoded_size, encoded_size = _BLOSC_HEADER.unpack_from(source.data)
    check_size(min(source.size, encoded_size), encoded_size)
    return decoded_size


def decode_with(codec: Any, source: np.ndarray, out: np.ndarray) -> None:
    try:
        codec.decode(source, out)
    except (RuntimeError, ValueError) as error:
        raise UnusualChunkError(str(error)) from error


class _Zstd:
    """Encodes with zstandard, as numcodecs makes two fresh chunk-sized buffers for each call."""

    def __init__(self, config: dict[str, Any], itemsize: int) -> None:
        level = min(config.get("level", 0), zstandard.MAX_COMPRESSION_LEVEL)
        self._settings = level, bool(config.get("checksum"))
        self._codec = numcodecs.Zstd()

    def decode(self, source: np.ndarray, out: np.ndarray) -> None:
        try:
            if zstandard.frame_content_size(source.data) != out.size:
                # Several frames, or one that doesn't state its size: only decoding will tell.
                frames = zstandard.ZstdDecompressor().stream_reader(
                    source.data, read_across_frames=True
                )
                check_size(frames.readinto(out.data) + len(frames.read(1)), out.size)
        except zstandard.ZstdError as error:
            raise UnusualChunkError(str(error)) from error
        decode_with(self._codec, source, out)

    def encode(self, data: np.ndarray) -> Iterator[Bytes]:
        # Taken, not borrowed: a context that an error left in mid-stream is not used again.
        settings, context = vars(_this_thread).pop("zstd", (None, None))
        if settings != self._settings:
            level, checksum = self._settings
            context = zstandard.ZstdCompressor(level=level, write_checksum=checksum)
        if data.size <= zstandard.BLOCKSIZE_MAX:
            yield context.compress(data.data)
        else:
            piece = host_array((min(_ZSTD_PIECE, data.size),), BYTE)
            stream = context.stream_reader(data.data, size=data.size)
            while count := stream.readinto(piece.data):
                yield piece[:count]
        if context.memory_size() <= _LARGEST_KEPT_CONTEXT:
            _this_thread.zstd = self._settings, context


class Blosc:
    """Encodes into reused memory, where numcodecs makes two fresh chunk-sized buffers."""

    def __init__(self, config: dict[str, Any], itemsize: int) -> None:
        self.block_bytes: int = config.get("blocksize", 0)  # zero leaves it to Blosc
        self._typesize = config.get("typesize") or itemsize
        shuffle = config.get("shuffle", 1)
        if shuffle == numcodecs.Blosc.AUTOSHUFFLE:
            shuffle = "bitshuffle" if self._typesize == 1 else "shuffle"
        self._codec = numcodecs.Blosc(
            config.get("cname", "lz4"),
            config.get("clevel", 5),
            _BLOSC_SHUFFLES.get(shuffle, shuffle),
            self.block_bytes,
            typesize=self._typesize,
        )

    def decode(self, source: np.ndarray, out: np.ndarray) -> None:
        check_size(blosc_decoded_size(source), out.size)
        decode_with(self._codec, source, out)

    def encode(self, data: np.ndarray) -> Iterator[Bytes]:
        codec, compress = self._codec, _blosc_compress()
        if compress is None or data.size > numcodecs.blosc.MAX_BUFFERSIZE:
            yield codec.encode(data)
            return
        out = host_array((data.size + numcodecs.blosc.MAX_OVERHEAD,), BYTE)
        settings = codec.clevel, codec.shuffle, self._typesize
        buffers = data.size, data.ctypes.data, out.ctypes.data, out.size
        count = compress(*settings, *buffers, codec.cname.encode(), codec.blocksize, 1)
        if count <= 0:
            raise RuntimeError(f"error during blosc compression: {count}")
        yield out[:count]


@cache
def _blosc_compress() -> Callable[..., int] | None:
    """The C function that compresses, from numcodecs' Blosc. None if that does not export it."""
    compress = getattr(ctypes.CDLL(numcodecs.blosc.__file__), "blosc_compress_ctx", None)
    if compress is not None:
        number, size, pointer = ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p
        compress.argtypes = [
            *(number, number, size),  # level, shuffle, item size
            *(size, pointer, pointer, size),  # the source's size, source, target, the target's size
            *(ctypes.c_char_p, size, number),  # compressor, block size, threads
        ]
    return compress


class _LZ4:
    def __init__(self, config: dict[str, Any], itemsize: int) -> None:
        self._codec = numcodecs.LZ4(config.get("acceleration", 1))

    def decode(self, source: np.ndarray, out: np.ndarray) -> None:
        check_size(int.from_bytes(source[:4].tobytes(), "little"), out.size)
        decode_with(self._codec, source, out)

    def encode(self, data: np.ndarray) -> Iterator[Bytes]:
        yield self._codec.encode(data)


class _Zlib:
    _window = zlib.MAX_WBITS
    _has_members = False

    def __init__(self, config: dict[str, Any], itemsize: int) -> None:
        self._level = config.get("level", 1)

    def decode(self, source: np.ndarray, out: np.ndarray) -> None:
        done = 0
        try:
            for piece in self._inflate(source):
                if done + len(piece) > out.size:
                    raise ValueError(f"it holds more than the {out.size} bytes expected")
                out[done : done + len(piece)] = np.frombuffer(piece, BYTE)
                done += len(piece)
        except zlib.error as error:
            raise UnusualChunkError(str(error)) from error
        check_size(done, out.size)

    def _inflate(self, source: np.ndarray) -> Iterator[bytes]:
        stream = zlib.decompressobj(self._window)
        for start in range(0, source.size, _ZLIB_PIECE):
            rest: bytes | memoryview = source[start : start + _ZLIB_PIECE].data
            while rest:
                if stream.eof:
                    # zlib ignores what follows its stream. gzip allows zeros, and further members.
                    if not self._has_members or not (rest := bytes(rest).lstrip(b"\0")):
                        break
                    stream = zlib.decompressobj(self._window)
                yield stream.decompress(rest, _ZLIB_PIECE)
                rest = stream.unused_data if stream.eof else stream.unconsumed_tail
        if not stream.eof:
            raise UnusualChunkError("it ends in the middle of its compressed stream")

    def encode(self, data: np.ndarray) -> Iterator[Bytes]:
        stream = zlib.compressobj(self._level, wbits=self._window)
        for start in range(0, data.size, _ZLIB_PIECE):
            yield stream.compress(data[start : start + _ZLIB_PIECE].data)
        yield stream.flush()


class _Gzip(_Zlib):
    _window = 16 + zlib.MAX_WBITS
    _has_members = True


_BLOSC_SETTINGS = {
    "cname": numcodecs.blosc.list_compressors(),
    "clevel": range(10),
    "shuffle": [*_BLOSC_SHUFFLES, -1, 0, 1, 2],
    "blocksize": range(1 << 31),
    "typesize": range(1 << 31),
}
# Each compressor, and the values of its settings that it is known to treat as zarr does.
_COMPRESSORS: dict[str, tuple[Callable[[dict[str, Any], int], Compressor], dict[str, Any]]] = {
    "blosc": (Blosc, _BLOSC_SETTINGS),
    "gzip": (_Gzip, {"level": range(-1, 10)}),
    "lz4": (_LZ4, {"acceleration": range(1 << 31)}),
    "zlib": (_Zlib, {"level": range(-1, 10)}),
    "zstd": (_Zstd, {"level": range(-(1 << 17), 1 << 31), "checksum": range(2)}),
}


def compressor_for(name: str, config: dict[str, Any], itemsize: int) -> Compressor | None:
    """Our compressor for a codec, or None to leave an unknown codec or setting to zarr."""
    if name not in _COMPRESSORS:
        return None
    make, known = _COMPRESSORS[name]
    for key, value in config.items():
        allowed = known.get(key, ())
        kinds = (int, bool) if isinstance(allowed, range) else (int, str)
        if key != "id" and not (type(value) in kinds and value in allowed):
            return None
    return make(config, itemsize)
