"""Small modules, and the answers that they give when they are run directly."""

import copy

import cubed
import numpy as np
import torch
from torch import nn

import torchcubed

ROWS = np.random.default_rng(0).standard_normal((22, 8)).astype("float32")


def network(hidden=16, seed=0):
    """In training mode, where its answers would be quite different."""
    torch.manual_seed(seed)
    layers = nn.Linear(8, hidden), nn.BatchNorm1d(hidden), nn.Dropout(), nn.Linear(hidden, 8)
    return nn.Sequential(*layers)


def directly(model, values=ROWS):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(torch.from_numpy(values.copy())).numpy()


def mapped(f, spec, values=ROWS, *, rows=6, batch_size=None, **options):
    x = cubed.from_array(values, chunks=(rows, *values.shape[1:]), spec=spec)
    function = torchcubed.tensor_function(f, batch_size=batch_size)
    return cubed.map_blocks(function, x, **{"dtype": values.dtype} | options)


def assert_computes(array, expected, **options):
    """Returns the report."""
    with torchcubed.Report() as report:
        result = np.asarray(array.compute(**options))
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)
    return report


def modes(report):
    return {chunk.mode for chunk in report.chunks}
