import numpy as np
import xarray as xr
import xarray_regrid  # noqa: F401

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import STACK

FINE = STACK.assign_coords(y=np.linspace(30, 53, 24), x=np.linspace(0, 29, 30))
COARSE = xr.Dataset(coords={"y": np.arange(32.0, 52, 4), "x": np.arange(2.0, 28, 5)})
CLASSES = (FINE.fillna(0) * 5).clip(0, 3).astype("int32")

CALLS = {
    "linear": lambda c: c(FINE).regrid.linear(COARSE),
    "nearest": lambda c: c(FINE).regrid.nearest(COARSE),
    "cubic": lambda c: c(FINE.fillna(0)).regrid.cubic(COARSE),
    "conservative": lambda c: c(FINE).regrid.conservative(COARSE, latitude_coord="y"),
    "conservative_dataset": lambda c: c(FINE.to_dataset()).regrid.conservative(
        COARSE, skipna=False
    ),
    "most_common": lambda c: c(CLASSES).regrid.most_common(COARSE, np.arange(4), time_dim="z"),
    "variance": lambda c: c(FINE).regrid.stat(COARSE, "var", time_dim="z", skipna=True),
}

test_call = comparison_of(CALLS)
