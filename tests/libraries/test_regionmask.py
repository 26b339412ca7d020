import numpy as np
import regionmask
from shapely import box

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import TAS

REGIONS = regionmask.Regions([box(-1, 39, 7, 51), box(7, 39, 16, 47)])

CALLS = {
    "groupby": lambda c: c(TAS).groupby(REGIONS.mask(c(TAS))).mean(),
    "weighted": lambda c: (
        c(TAS).weighted(REGIONS.mask_3D(c(TAS)) * np.cos(np.deg2rad(TAS.lat))).mean(["lat", "lon"])
    ),
}

test_call = comparison_of(CALLS)
