"""StoredArray against zarr, on intact stores."""

import numpy as np
import pytest

from tests.chunks.layouts import (
    DIRECT,
    LAYOUTS,
    SHAPE,
    assert_same,
    chunk_files,
    create,
    everything,
    read_async,
    sample,
    stale,
)
from torchcubed.chunks.stored import StoredArray

REGIONS = [
    np.s_[0:4, 0:6, 0:4],  # one chunk
    np.s_[8:11, 6:9, 4:7],  # the ragged corner
    np.s_[8:11, 0:6, 0:4],  # most of a chunk, at the edge
    np.s_[5:6, 1:3, 2:3],  # a small part of one
    np.s_[0:8, 0:6, 0:4],  # two that are adjacent in memory
    np.s_[1:10, 2:8, 3:6],  # parts of all
    np.s_[3:3, 0:9, 0:7],  # nothing
]


@pytest.mark.parametrize("name", LAYOUTS)
def test_reads_what_zarr_wrote(tmp_path, name):
    array = create(tmp_path, LAYOUTS[name])
    array[:9, :, :3] = sample((9, 9, 3), array.dtype)  # some chunks are missing
    expected = array[...]
    stored = StoredArray(array)
    assert stored.direct == (name in DIRECT)
    for region in [*REGIONS, everything(SHAPE)]:
        assert_same(stored.read(region, stale), expected[region])
    assert_same(read_async(stored, REGIONS[5]), expected[REGIONS[5]])


@pytest.mark.parametrize("name", LAYOUTS)
def test_zarr_reads_what_was_written(tmp_path, name):
    array = create(tmp_path, LAYOUTS[name])
    expected = np.full(SHAPE, array.fill_value, array.dtype)
    stored = StoredArray(array)
    for seed, region in enumerate(REGIONS):
        expected[region] = data = sample(expected[region].shape, stored.dtype, seed)
        stored.write(region, data)
    np.testing.assert_array_equal(array[...], expected)
    assert len(chunk_files(tmp_path)) == 12
