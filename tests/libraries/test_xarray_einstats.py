import numpy as np
from scipy.stats import norm
from xarray_einstats import linalg, numba, stats

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import ENSEMBLE, noise

PARALLEL = {"dask": "parallelized"}
SQUARES = noise("squares", "member step lon", gaps=0).isel(member=slice(4))

CALLS = {
    "logpdf": lambda c: stats.XrContinuousRV(norm, 0.5, 2).logpdf(
        c(ENSEMBLE), apply_kwargs=PARALLEL
    ),
    "einsum": lambda c: linalg.einsum(
        [["member"], ["member"]], c(ENSEMBLE), c(ENSEMBLE), dask="allowed"
    ),
    "inv": lambda c: linalg.inv(
        c(SQUARES, member=-1, lon=-1), dims=("member", "lon"), output_dtypes=[float], **PARALLEL
    ),
    "norm": lambda c: linalg.norm(c(ENSEMBLE), dims="member", dask="allowed"),
    "histogram": lambda c: numba.histogram(
        c(ENSEMBLE.fillna(0), member=-1), "member", bins=np.arange(-3.0, 4), **PARALLEL
    ),
}

test_call = comparison_of(CALLS)
