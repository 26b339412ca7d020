"""Settings as files, the environment and people spell them."""

import warnings

import cubed
import numpy as np
import pytest
import torch
from cubed.runtime.create import create_executor

import torchcubed
from torchcubed.array_api.interop import functions, users_code
from torchcubed.compat.loading import zarr_indexer
from torchcubed.runtime.executors import chosen_options


@pytest.mark.parametrize(
    ("text", "size"),
    [("2gb", 2 * 10**9), ("2G\r", 2 * 10**9), ("4.1GB", 41 * 10**8), ("2Gi", 2**31), ("1e3", 1000)],
)
def test_sizes(make_spec, text, size):
    spec = make_spec(allowed_mem=text, reserved_mem=text, allowed_device_mem=text)
    assert spec.allowed_mem == spec.reserved_mem == spec.allowed_device_mem == size


def test_executor_options_as_text(make_spec):
    given = {"use_backups": "false", "max_workers": " 3", "compute_arrays_in_parallel": "Yes"}
    expected = {"use_backups": False, "max_workers": 3, "compute_arrays_in_parallel": True}
    assert make_spec(executor_options=given).executor_options == expected
    assert chosen_options(create_executor("threads", given), {}) == expected
    for name, value in [("use_backups", "perhaps"), ("max_workers", 0), ("retries", "two")]:
        with pytest.raises(ValueError, match=f"{name}=.* is not understood"):
            make_spec(executor_options={name: value})


def test_objects_and_the_home_directory_in_the_configuration(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = {"array_namespace": torchcubed, "device": [torch.device("cpu")], "work_dir": "~/w"}
    with cubed.config.set({f"spec.{name}": value for name, value in options.items()}):
        x = torchcubed.persist(cubed.arange(3) + 1)
    assert x.spec.device == "cpu"
    assert isinstance(x.compute(), torchcubed.Array) and list((tmp_path / "w").iterdir())
    assert cubed.Spec("~/w").work_dir == "~/w"


def test_slices_with_any_supported_zarr():
    def for_recent_zarr(selection, shape, chunks):
        from zarr.core.chunk_grids import ChunkGrid
        from zarr.core.indexing import OrthogonalIndexer

        return OrthogonalIndexer(selection, shape, ChunkGrid.from_sizes(shape, chunks))

    indexer = zarr_indexer(for_recent_zarr, (slice(1, 5),), (8,), (3,))
    assert [each.chunk_coords for each in indexer] == [(0,), (1,)]


def test_only_our_array_is_refused_a_shuffle():
    class Array:
        def __len__(self):
            return 1

    with warnings.catch_warnings(record=True) as caught, users_code():
        for shuffle in (np.random.shuffle, np.random.default_rng(0).shuffle):
            shuffle(Array())
            with pytest.raises(UserWarning, match="shuffling"):
                shuffle(torchcubed.ones((3, 2)))
    assert "shuffling a 'Array'" in str(caught[0].message)


def test_an_error_that_sends_a_call_to_numpy_is_quoted(make_spec, monkeypatch):
    monkeypatch.setitem(functions.IMPLEMENTATIONS, np.sort, lambda a: len(5))
    y = cubed.map_blocks(lambda c: np.sort(c), cubed.arange(3, spec=make_spec()), dtype="i8")
    with torchcubed.Report() as report:
        np.testing.assert_array_equal(y.compute(), [0, 1, 2])
    assert "TypeError: object of type 'int' has no len" in report.fallbacks[0].reason
