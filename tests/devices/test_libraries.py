"""What cuFFT and cuSOLVER are given. The simulated devices refuse what those would get wrong."""

import numpy as np
import pytest
import torch

import torchcubed
from tests.support import random

SPECTRUM = random((6, 5)) + 1j * random((6, 5))[::-1]


def test_the_simulation_refuses_as_they_do(sim):
    with pytest.raises(AssertionError, match="cuFFT"):
        torch.fft.irfft(torch.from_numpy(SPECTRUM).to("sim"))
    with pytest.raises(AssertionError, match="cuSOLVER"):
        torch.linalg.eigh(torch.ones(2, 16_000, 1, 1, device="sim"))


@pytest.mark.parametrize("n", [None, 1, 2, 5, 6, 8, 9, 10, 15])
@pytest.mark.parametrize("axis", [0, -1])
def test_an_inverse_real_transform_ignores_what_numpy_ignores(sim, n, axis):
    x = torchcubed.asarray(SPECTRUM, device="sim")
    for transform in (np.fft.irfft, np.fft.hfft):
        np.testing.assert_allclose(transform(x, n, axis), transform(SPECTRUM, n, axis), atol=1e-5)
    np.testing.assert_allclose(np.fft.irfftn(x), np.fft.irfftn(SPECTRUM), atol=1e-5)
    np.testing.assert_array_equal(x, SPECTRUM)


@pytest.mark.parametrize("batch", [(33_000,), (2, 180, 100)])
def test_many_matrices_are_factorised_in_batches(sim, batch):
    values = random((*batch, 2, 2)) + 3 * np.eye(2)
    x = torchcubed.asarray(values, device="sim")
    for name in ("eigvalsh", "svdvals", "inv", "cholesky", "slogdet"):
        found, wanted = (getattr(np.linalg, name)(each) for each in (x, values))
        np.testing.assert_allclose(np.asarray(found), np.asarray(wanted), atol=1e-12)
    for pick in (lambda a: (a, a.reshape(-1, 2)[0]), lambda a: (a.reshape(-1, 2, 2)[0], a)):
        found, wanted = (np.linalg.solve(*pick(each)) for each in (x, values))
        np.testing.assert_allclose(found, wanted, atol=1e-12)
