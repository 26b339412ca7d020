"""A part of a chunk is read from only the tiles that hold it."""

import itertools
import re

import numcodecs
import numpy as np
import pytest

from tests.chunks.layouts import (
    LAYOUTS,
    SHAPE,
    TILED,
    TILED_SHAPE,
    assert_same,
    create,
    random_selection,
    read_async,
    sample,
    selected,
    stale,
    v2,
)
from torchcubed.chunks import tiles
from torchcubed.chunks.files import Extent
from torchcubed.chunks.stored import StoredArray
from torchcubed.chunks.tiles import unshuffle_into

LEVELS = (16, 128, 256)  # a level is 128 kB, and two blocks
BLOSC = v2(numcodecs.Blosc(blocksize=4096))


def stored_sample(root, layout, shape, **options):
    array = create(root, layout, shape=shape, **{"chunks": shape} | options)
    array[...] = sample(shape, array.dtype)
    return StoredArray(array), array[...]


def on_levels(levels):
    return levels, slice(0, LEVELS[1]), slice(0, LEVELS[2])


@pytest.fixture
def reads(monkeypatch):
    """The size of each read from a file."""
    sizes, read_into = [], Extent.read_into
    monkeypatch.setattr(
        Extent, "read_into", lambda self, out: (sizes.append(self.size), read_into(self, out))
    )
    return sizes


@pytest.mark.parametrize("name", LAYOUTS)
def test_selections_across_chunks(tmp_path, name):
    stored, values = stored_sample(tmp_path, LAYOUTS[name], SHAPE, chunks=(4, 6, 4))
    rng = np.random.default_rng(0)
    for _ in range(4):
        part = random_selection(SHAPE, rng)
        assert_same(stored.read(part, stale), selected(values, part))
    assert_same(read_async(stored, part), selected(values, part))


@pytest.mark.parametrize("slab_bytes", [100, 50_000, 1 << 20])
@pytest.mark.parametrize("name", TILED)
def test_selections_across_tiles(tmp_path, monkeypatch, name, slab_bytes):
    monkeypatch.setattr(tiles, "SLAB_BYTES", slab_bytes)
    shape = (10, *TILED_SHAPE[1:])
    stored, values = stored_sample(tmp_path, TILED[name], shape, chunks=TILED_SHAPE)
    assert stored.has_tiles
    rng = np.random.default_rng(slab_bytes)
    for _ in range(25):
        part = random_selection(shape, rng)
        assert_same(stored.read(part, stale), selected(values, part))


@pytest.mark.parametrize("layout", [v2(), BLOSC], ids=["raw", "blosc"])
@pytest.mark.parametrize(
    ("part", "share"),
    [
        (on_levels(slice(3, 4)), 1 / 16),
        (on_levels(np.array([0, 15])), 2 / 16),
        ((slice(0, 16), slice(70, 128), np.array([3, 200])), 1 / 2),
        ((np.array([1, 5, 9, 13]), slice(5, 9), slice(5, 9)), 2 / 16),
    ],
)
def test_only_the_tiles_of_a_part_are_read(tmp_path, reads, layout, part, share):
    stored, values = stored_sample(tmp_path, layout, LEVELS)
    assert_same(stored.read(part), selected(values, part))
    assert 0 < sum(reads) <= 1.05 * share * (tmp_path / "0.0.0").stat().st_size


def test_a_block_that_holds_several_rows_is_decoded_once(tmp_path, reads):
    shape = (8, 75, 256)  # each level ends inside the block in which the next begins
    stored, values = stored_sample(tmp_path, BLOSC, shape)
    part = np.s_[0:8, 0:75, 0:9]
    assert_same(stored.read(part), values[part])
    assert sum(reads) <= 1.01 * (tmp_path / "0.0.0").stat().st_size


def test_a_box_leaves_out_a_block_that_only_its_level_touches(tmp_path, reads):
    stored, values = stored_sample(tmp_path, BLOSC, (8, 60, 256))
    part = np.s_[1:2, 30:40, 0:9]  # level 1 begins in the first block, and these rows in the second
    assert_same(stored.read(part), values[part])
    assert sum(reads) < (tmp_path / "0.0.0").stat().st_size / 7


def blocks_of(data):
    """The encoded blocks of a Blosc chunk of `LEVELS`."""
    starts = np.frombuffer(data, "<u4", 32, 16).tolist()
    stops = dict(itertools.pairwise([*sorted(starts), len(data)]))
    return [data[start : stops[start]] for start in starts]


def with_blocks(data, blocks, order):
    starts, body = np.zeros(32, "<u4"), b""
    for index in order:
        starts[index] = 16 + starts.nbytes + len(body)
        body += blocks[index]
    return data[:16] + starts.tobytes() + body


def test_blocks_may_lie_in_any_order(tmp_path):
    stored, values = stored_sample(tmp_path, BLOSC, LEVELS)
    data = (path := tmp_path / "0.0.0").read_bytes()
    path.write_bytes(with_blocks(data, blocks_of(data), np.random.default_rng(0).permutation(32)))
    assert_same(stored.read(on_levels(slice(2, 9))), values[2:9])


def test_a_damaged_block_is_an_error_for_those_who_read_it(tmp_path):
    stored, values = stored_sample(tmp_path, BLOSC, LEVELS)
    data = (path := tmp_path / "0.0.0").read_bytes()
    blocks = blocks_of(data)
    blocks[6] = b"\xff" * len(blocks[6])
    path.write_bytes(with_blocks(data, blocks, range(32)))
    assert_same(stored.read(on_levels(slice(2, 3))), values[2:3])
    with pytest.raises(ValueError, match=re.escape(str(path))):
        stored.read(on_levels(slice(3, 4)))


@pytest.mark.parametrize("layout", [v2(), BLOSC], ids=["raw", "blosc"])
def test_a_file_that_is_cut_short_is_an_error_for_any_part(tmp_path, layout):
    stored, _ = stored_sample(tmp_path, layout, LEVELS)
    (path := tmp_path / "0.0.0").write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=re.escape(str(path))):
        stored.read(on_levels(slice(0, 1)))


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8, 16])
@pytest.mark.parametrize(("count", "length"), [(1, 1), (5, 3), (4, 1001), (1, 300_001)])
def test_shuffled_chunks_are_laid_end_to_end(itemsize, count, length):
    items = np.random.default_rng(0).integers(0, 256, (count, length, itemsize), np.uint8)
    out = np.zeros(items.size, np.uint8)
    unshuffle_into([chunk.T.tobytes() for chunk in items], itemsize, out)
    np.testing.assert_array_equal(out, items.ravel())
