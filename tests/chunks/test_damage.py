"""A damaged chunk is an error that names it."""

import json
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zarr
import zstandard

from tests.chunks.layouts import (
    CHUNKS,
    DIRECT,
    LAYOUTS,
    SHAPE,
    TILED,
    assert_same,
    chunk_files,
    create,
    everything,
    read_async,
    sample,
    stale,
)
from torchcubed.chunks.stored import StoredArray

CHUNK = everything(CHUNKS)
COMPRESSED = ["v3 zstd", "v2 blosc", "v2 gzip", "v2 zlib", "v2 lz4"]
DAMAGE = {
    "empty": lambda data: b"",
    "halved": lambda data: data[: len(data) // 2],
    "a byte short": lambda data: data[:-1],
    "noise": lambda data: np.random.default_rng(0).bytes(len(data) + 1),
}


def one_chunk(root, layout, **options):
    """An array with only its first chunk written, and that chunk's file."""
    array = create(root, layout, **options)
    shape = options.get("chunks", CHUNKS)
    array[everything(shape)] = sample(shape, array.dtype)
    (key,) = chunk_files(root)
    return array, root / key


def names(path):
    return pytest.raises(Exception, match=re.escape(str(path)))


@pytest.mark.parametrize("name", LAYOUTS)
def test_damage_is_named(tmp_path, name):
    array, path = one_chunk(tmp_path, LAYOUTS[name])
    stored, intact = StoredArray(array), path.read_bytes()
    for damage in DAMAGE.values():
        path.write_bytes(damage(intact))
        with names(path):
            stored.read(CHUNK, stale)
        with names(path):
            read_async(stored, np.s_[0:5, 0:7, 0:3])


@pytest.mark.parametrize("name", DIRECT)
def test_bytes_after_the_end_are_read_exactly_where_zarr_reads_them(tmp_path, name):
    array, path = one_chunk(tmp_path, DIRECT[name])
    stored, intact = StoredArray(array), path.read_bytes()
    for extra in (bytes(1), bytes(16), bytes(300_000), b"trailer", intact):
        path.write_bytes(intact + extra)
        try:
            expected = array[CHUNK]
        except Exception:
            with names(path):
                stored.read(CHUNK, stale)
        else:
            assert_same(stored.read(CHUNK, stale), expected)


@pytest.mark.parametrize("name", ["v2 blosc", "v2 gzip", "v2 zlib", "v2 shuffle blosc"])
def test_a_padded_chunk_can_be_updated(tmp_path, name):
    array, path = one_chunk(tmp_path, LAYOUTS[name])
    expected = array[CHUNK]
    expected[0] = -1
    path.write_bytes(path.read_bytes() + bytes(16))
    StoredArray(array).write(np.s_[0:1, 0:6, 0:4], expected[:1])
    assert_same(array[CHUNK], expected)


def test_zarr_decides_on_a_chunk_that_the_direct_path_turns_down(tmp_path):
    array, path = one_chunk(tmp_path, DIRECT["v2 gzip"])
    expected, data = array[CHUNK], bytearray(path.read_bytes())
    data[3] |= 0x80  # a reserved flag, which Python's gzip ignores and zlib refuses
    path.write_bytes(data)
    assert_same(StoredArray(array).read(CHUNK, stale), expected)
    expected[0] = -1
    StoredArray(array).write(np.s_[0:1, 0:6, 0:4], expected[:1])
    assert_same(array[CHUNK], expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("v2 zstd", {"level": "3"}),
        ("v2 zstd", {"level": None}),
        ("v2 zlib", {"level": "1"}),
        ("v2 gzip", {"level": 4.0}),
        ("v2 blosc", {"clevel": "5", "shuffle": "1", "blocksize": "0"}),
        ("v2 lz4", {"acceleration": "1"}),
    ],
)
def test_settings_as_other_writers_spell_them(tmp_path, name, settings):
    array, _ = one_chunk(tmp_path, DIRECT[name])
    metadata = json.loads((tmp_path / ".zarray").read_text())
    metadata["compressor"] |= settings
    (tmp_path / ".zarray").write_text(json.dumps(metadata))
    assert_same(StoredArray(zarr.open_array(tmp_path)).read(CHUNK, stale), array[CHUNK])


@pytest.mark.parametrize("name", [name for name in DIRECT if name != "shards index first"])
def test_a_terabyte_is_refused_unread(tmp_path, name):
    array, path = one_chunk(tmp_path, DIRECT[name])
    os.truncate(path, 1 << 40)
    try:
        with names(path):
            StoredArray(array).read(CHUNK, stale)
    finally:
        path.unlink()


@pytest.mark.parametrize("name", COMPRESSED)
@pytest.mark.parametrize("length", [10, 4_000_000], ids=["short", "bomb"])
def test_a_valid_stream_of_the_wrong_length(tmp_path, name, length):
    array, path = one_chunk(tmp_path / "a", DIRECT[name])
    other = create(tmp_path / "b", DIRECT[name], shape=(length,), chunks=(length,), dtype="u1")
    other[...] = 1
    (tmp_path / "b" / chunk_files(tmp_path / "b")[0]).replace(path)
    tracemalloc.start()
    try:
        with names(path):
            StoredArray(array).read(CHUNK, stale)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1_000_000


@pytest.mark.parametrize("length", [10, 4_000_000], ids=["short", "bomb"])
def test_zstd_of_unstated_and_wrong_length(tmp_path, length):
    array, path = one_chunk(tmp_path, DIRECT["v3 zstd"])
    path.write_bytes(zstandard.ZstdCompressor(write_content_size=False).compress(bytes(length)))
    with names(path):
        StoredArray(array).read(CHUNK, stale)


@pytest.mark.parametrize("name", ["v3 crc32c", "v3 zstd crc32c", "v3 zstd checksum", "v3 gzip"])
def test_checksums_catch_one_flipped_bit(tmp_path, name):
    array, path = one_chunk(tmp_path, DIRECT[name])
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with names(path):
        StoredArray(array).read(np.s_[0:1, 0:1, 0:1])


@pytest.mark.parametrize("name", ["v3 raw", "shards zstd", "v2 delta", "shards of two compressors"])
def test_only_a_complete_write_replaces_a_damaged_chunk(tmp_path, name):
    array, path = one_chunk(tmp_path, LAYOUTS[name])
    path.write_bytes(b"")
    stored, data = StoredArray(array), sample(SHAPE, array.dtype)
    with names(path):
        stored.write(np.s_[0:1, 0:6, 0:4], data[0:1, 0:6, 0:4])
    assert path.read_bytes() == b""
    stored.write(CHUNK, data[CHUNK])
    assert_same(data[CHUNK], array[CHUNK])


def test_fuzz_against_zarr(tmp_path):
    rounds = int(os.environ.get("TORCHCUBED_FUZZ_ROUNDS", "100"))
    result = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-m", "tests.chunks.fuzz", tmp_path, str(rounds)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120 + rounds,
    )
    assert result.returncode == 0, result.stdout[-500:] + result.stderr
    assert f"{rounds * len(DIRECT | TILED)} damaged chunks" in result.stdout
