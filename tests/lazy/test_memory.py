"""Operations cut their chunks to fit the bound, and a process gives back what its tasks freed."""

import math
import sys

import cubed
import numpy as np
import pytest
import xarray as xr
import zarr

from tests.support import random, run_python, stored
from torchcubed._task import Task, running
from torchcubed.array_api import asarray
from torchcubed.array_api.array import node_of
from torchcubed.devices.buffers import BufferPool, host_array
from torchcubed.devices.driver import CPU

VALUES = random((80, 250))  # in chunks of 40 kB

WIDER_THAN_THEIR_CHUNKS = {
    "complex": lambda x: np.abs(np.where(x > 0.5, x.astype("float64") + x, x * 1j)),
    "broadcast": lambda x: abs(x[:, :6, None] - x[:, None, :]).sum(0),
    "interp": lambda x: np.interp(x, [0, 0.5, 1], [1, 2, 0]),
    "many operands": lambda x: np.select([x > 0.5, x < 0.1], [x.astype("float64"), x * 2]),
}


@pytest.mark.parametrize("program", WIDER_THAN_THEIR_CHUNKS.values(), ids=WIDER_THAN_THEIR_CHUNKS)
def test_elementwise_results_are_cut_to_fit(program, tmp_path, lazy_spec):
    spec = lazy_spec(allowed_mem="400kB")
    result = program(cubed.from_zarr(stored(tmp_path / "x", VALUES, (40, 250)), spec=spec))
    assert cubed.plan(result).max_projected_mem <= spec.allowed_mem
    np.testing.assert_allclose(result.compute(), program(VALUES), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("chunks", [(10, 250), (7, 100), (80, 20)])
def test_chunks_too_large_to_copy_whole_are_rechunked_in_parts(chunks, tmp_path, lazy_spec):
    spec = lazy_spec(allowed_mem="130kB")
    x = cubed.from_zarr(stored(tmp_path / "x", VALUES, (40, 250)), spec=spec).rechunk(chunks)
    assert x.chunksize == chunks
    np.testing.assert_array_equal(x.compute(), VALUES)


@pytest.mark.parametrize("function", [np.gcd, np.lcm, np.ldexp, lambda a, b: np.frexp(a)[1]])
def test_functions_that_widen_their_operands_wait_to_run_in_tiles(function):
    values = np.arange(-6, 6, dtype="int8")
    with running(task := Task(CPU)):
        result = function(asarray(values), asarray(values[::-1]))
        assert node_of(result).tensor is None and not task.modes
    np.testing.assert_array_equal(result, function(values, values[::-1]))


def test_a_pool_keeps_only_the_idle_bytes_that_it_is_allowed():
    pool = BufferPool(bytearray)
    loans = [pool.lend(100) for _ in range(5)]
    del loans
    assert [pool.clear(keep=250), pool.clear(keep=250), pool.clear()] == [300, 0, 200]


@pytest.mark.parametrize("nbytes", [(2 << 20) + 1, (4 << 20) - 1, 6 << 20])
def test_a_pooled_block_begins_on_a_huge_page(nbytes):
    block = host_array((nbytes,), np.dtype("uint8"))
    block[...] = 1
    assert (block.ctypes.data % (2 << 20), block.sum()) == (0, nbytes)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_holes_in_the_heap_stay_within_the_bound(tmp_path):
    """Each `roll` is an aligned allocation, which glibc does not put where the last one was."""
    program = """
        import sys
        from pathlib import Path
        import cubed, numpy as np, torchcubed
        from benchmarks.machine import resident_megabytes

        def total(count, side):
            options = {"array_namespace": torchcubed, "compile": False}
            spec = cubed.Spec(sys.argv[1], allowed_mem="30MB", **options)
            x = cubed.arange(count * side, dtype="int32", chunks=side, spec=spec)
            y = cubed.map_blocks(lambda c: np.roll(c, 1) - np.roll(c, -1), x, dtype=x.dtype)
            return y.sum().compute(max_workers=2)

        total(4, 10)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_megabytes("VmRSS")
        assert total(100, 1_000_000) == 0
        print(resident_megabytes("VmHWM") - before)
    """
    assert float(run_python(program, tmp_path)) <= 60


def test_a_correlation_is_cut_to_fit(tmp_path, lazy_spec):
    x = cubed.from_zarr(
        stored(tmp_path / "x", VALUES, (40, 250)), spec=lazy_spec(allowed_mem="250kB")
    )
    found, right = (xr.corr(da, da * da, "dim_0") for da in map(xr.DataArray, (x, VALUES)))
    np.testing.assert_allclose(found.compute(), right, rtol=1e-5)


@pytest.mark.parametrize("outer", [np.s_[::-1], np.s_[8:1:-3], np.s_[:0:-2]])
@pytest.mark.parametrize("inner", [np.s_[1:2], np.s_[::-2], np.s_[1:], np.s_[2:2], np.s_[::-1], -1])
def test_a_part_of_a_reversed_chunk_holds_no_copy_of_the_whole(outer, inner):
    values = np.arange(40).reshape(10, 4)
    x = asarray(values, copy=True)
    part = x[outer, ::-1][inner]
    assert not part.size or node_of(part).tensor.untyped_storage().nbytes() == part.size * 8
    np.testing.assert_array_equal(part, values[outer, ::-1][inner])
    part[...] = values[outer, ::-1][inner] = -values[outer, ::-1][inner]
    np.testing.assert_array_equal(x, values)


@pytest.mark.filterwarnings("error")
def test_turning_many_maps_into_series_stores_no_tiny_pieces(tmp_path, lazy_spec):
    shape, spec = (3200, 250, 250), lazy_spec(allowed_mem="40MB")
    zarr.create_array(tmp_path / "x", shape=shape, chunks=(16, 250, 250), dtype="float32")
    series = cubed.from_zarr(tmp_path / "x", spec=spec).rechunk((3200, 1, 250))
    targets = [target for _, target in series._plan.dag.nodes(data="target") if target is not None]
    pieces = [math.prod(each.chunks) * 4 for each in targets if each.shape == shape]
    assert 3 <= len(pieces) <= 6 and min(pieces) >= 200_000
    assert cubed.plan(series).max_projected_mem <= spec.allowed_mem
