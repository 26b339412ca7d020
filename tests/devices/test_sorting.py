import numpy as np
import pytest
import torch

import torchcubed


def test_the_simulation_sorts_as_cuda_does(sim):
    assert torch.tensor([1, -np.nan]).to("sim").argsort().cpu().tolist() == [1, 0]


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_a_nan_sorts_last_whatever_its_sign(sim, dtype):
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
