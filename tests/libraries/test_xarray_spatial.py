import numpy as np
import xrspatial
from xrspatial import classify, convolution, focal, multispectral, zonal

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import RASTER, STACK

KERNEL = convolution.circle_kernel(1, 1, 2)
ZONES = (RASTER.fillna(0) // 40).astype("int32")

CALLS = {
    "slope": lambda c: xrspatial.slope(c(RASTER)),
    "aspect": lambda c: xrspatial.aspect(c(RASTER)),
    "hillshade": lambda c: xrspatial.hillshade(c(RASTER)),
    "ndvi": lambda c: multispectral.ndvi(c(STACK)[0], c(STACK)[1]),
    "true_color": lambda c: multispectral.true_color(*c(STACK)[:3]),
    "focal_mean": lambda c: focal.mean(c(RASTER), passes=2),
    "convolution": lambda c: convolution.convolution_2d(c(RASTER), KERNEL),
    "hotspots": lambda c: focal.hotspots(c(RASTER), KERNEL),
    "reclassify": lambda c: classify.reclassify(c(RASTER), [80, 110, np.inf], [1, 2, 3]),
    "equal_interval": lambda c: classify.equal_interval(c(RASTER), k=4),
    "proximity": lambda c: xrspatial.proximity(c(ZONES), target_values=[3], max_distance=120),
    "zonal_statistics": lambda c: zonal.stats(c(ZONES), c(RASTER), stats_funcs=["mean", "max"]),
}

test_call = comparison_of(
    CALLS, zonal_statistics=(TypeError, "it needs np.unique to have an unknown length")
)
