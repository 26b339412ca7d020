import numpy as np
import pytest
import torch

import torchcubed


@pytest.fixture
def radix_sort(monkeypatch):
    """Sorts floats by their bits, as CUDA does, so that a NaN with its sign bit set is least."""
    argsort = torch.Tensor.argsort

    def by_bits(keys, *args, **options):
        if keys.is_floating_point():
            bits = keys.view(getattr(torch, f"int{8 * keys.itemsize}"))
            keys = torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
        return argsort(keys, *args, **options)

    monkeypatch.setattr(torch.Tensor, "argsort", by_bits)
    assert torch.tensor([1, -np.nan]).argsort().tolist() == [1, 0]


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_a_nan_sorts_last_whatever_its_sign(sim, radix_sort, dtype):
    values = np.array([2, -np.nan, 0.0, -1, np.nan, -0.0, 5], dtype)
    x = torchcubed.asarray(values, device="sim")
    assert torchcubed.argsort(x).tolist() == np.argsort(values, stable=True).tolist()
    for function in (np.sort, np.nanmedian, np.median, torchcubed.unique_values):
        expected = (
            np.unique(values, equal_nan=False)
            if "unique" in function.__name__
            else function(values)
        )
        np.testing.assert_array_equal(function(x), expected)
