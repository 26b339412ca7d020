import cubed
import numpy as np
import pytest

from torchcubed import lazy
from torchcubed.lazy.algebra import regression


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("skipna", [True, False])
@pytest.mark.parametrize("few", [0, 3])
def test_gaps_of_whole_lanes_and_of_single_values(lazy_spec, monkeypatch, dtype, skipna, few):
    monkeypatch.setattr(regression, "_FEW_FUNCTIONS", few)
    monkeypatch.setattr(regression, "_TILE", 15)
    y = np.random.default_rng(0).normal(280, 1, (20, 7)).astype(dtype)
    y[:, 0] = y[:5, 1] = y[7, 2] = y[[10, 14], 3] = y[15, 4] = np.nan
    design = np.vander(np.arange(20.0), 3)
    expected = np.full((3, 7), np.nan)
    for lane, values in enumerate(y.T.astype("f8")):
        if (is_there := ~np.isnan(values)).all() or (skipna and is_there.any()):
            expected[:, lane] = np.linalg.lstsq(design[is_there], values[is_there])[0]
    x = cubed.from_array(y, chunks=(5, 7), spec=lazy_spec())
    found = lazy.least_squares(design, x, skipna=skipna)[0].compute()
    np.testing.assert_allclose(found, expected, rtol=1e-7)
