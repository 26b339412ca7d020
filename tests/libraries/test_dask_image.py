import numpy as np
from dask_image import ndfilters, ndfourier, ndinterp, ndmeasure, ndmorph
from scipy import ndimage

from tests.libraries.comparing import NotLazy, Unreported, comparison_of
from tests.libraries.samples import RASTER

WHOLE = RASTER.fillna(100)
LABELS = (WHOLE // 40).astype("int32")


def like_scipy(module, name, *arrays, **options):
    """dask-image takes no array in memory, and its functions are named after SciPy's."""
    return lambda c: getattr(ndimage if c.in_memory else module, name)(
        *(c(x).data for x in arrays), **options
    )


def count_of_objects(c):
    return like_scipy(ndmeasure, "label", WHOLE > 110)(c)[1]


CALLS = {
    "gaussian_filter": like_scipy(ndfilters, "gaussian_filter", RASTER, sigma=0.6),
    "median_filter": like_scipy(ndfilters, "median_filter", WHOLE, size=3),
    "sobel": like_scipy(ndfilters, "sobel", RASTER),
    "convolve": like_scipy(ndfilters, "convolve", RASTER, weights=np.eye(3), mode="wrap"),
    "binary_opening": like_scipy(ndmorph, "binary_opening", WHOLE > 85),
    "fourier_gaussian": like_scipy(ndfourier, "fourier_gaussian", RASTER + 0j, sigma=1),
    "affine_transform": like_scipy(
        ndinterp, "affine_transform", WHOLE, matrix=np.eye(2) / 2, order=1
    ),
    "spline_filter": like_scipy(ndinterp, "spline_filter", WHOLE, order=2),
    "mean_by_label": lambda c: (ndimage if c.in_memory else ndmeasure).mean(
        c(WHOLE).data, c(LABELS).data, [1, 2, 3]
    ),
    "label": count_of_objects,
}

test_call = comparison_of(
    CALLS,
    label=(Unreported, "a Report does not see the functions of dask.delayed"),
    mean_by_label=(NotLazy, "x[mask] counts the mask at once"),
)
