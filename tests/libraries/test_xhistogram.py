import numpy as np
from xhistogram.xarray import histogram

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import FORECAST, OBSERVED

BINS = np.linspace(-3, 3, 7)

CALLS = {
    "of_everything": lambda c: histogram(c(OBSERVED), bins=BINS),
    "along_a_dimension": lambda c: histogram(c(OBSERVED), bins=BINS, dim=["step"], density=True),
    "joint": lambda c: histogram(c(OBSERVED), c(FORECAST), bins=[BINS, BINS], dim=["lat", "lon"]),
    "weighted": lambda c: histogram(c(OBSERVED), bins=BINS, weights=abs(c(FORECAST).fillna(0))),
}

test_call = comparison_of(CALLS)
