import numpy as np
import xskillscore as xs

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import ENSEMBLE, FORECAST, OBSERVED

WEIGHTS = (
    np.cos(np.deg2rad(OBSERVED.lat)).broadcast_like(OBSERVED[0]).drop_vars("step", errors="ignore")
)
EDGES = np.array([-9, -0.5, 0.5, 9])


def pair(c, **chunks):
    return c(OBSERVED, **chunks), c(FORECAST, **chunks)


def along_steps(score, **options):
    return lambda c: score(*pair(c, step=-1), dim="step", **options)


def weighted(score):
    return lambda c: score(
        *pair(c, lat=-1, lon=-1), dim=["lat", "lon"], weights=WEIGHTS, skipna=True
    )


def members(c):
    return c(OBSERVED), c(ENSEMBLE, member=-1)


CALLS = {
    "rmse": along_steps(xs.rmse),
    "pearson_r": along_steps(xs.pearson_r, skipna=True),
    "pearson_r_p_value": along_steps(xs.pearson_r_p_value, skipna=True),
    "spearman_r": along_steps(xs.spearman_r, skipna=True),
    "effective_sample_size": along_steps(xs.effective_sample_size),
    "median_absolute_error": along_steps(xs.median_absolute_error, skipna=True),
    "linslope": along_steps(xs.linslope, skipna=True),
    "weighted_rmse": weighted(xs.rmse),
    "weighted_mae": weighted(xs.mae),
    "weighted_r2": weighted(xs.r2),
    "weighted_smape": weighted(xs.smape),
    "weighted_pearson_r": weighted(xs.pearson_r),
    "crps_ensemble": lambda c: xs.crps_ensemble(*members(c), dim="step"),
    "crps_gaussian": lambda c: xs.crps_gaussian(
        c(OBSERVED), c(ENSEMBLE).mean("member"), c(ENSEMBLE).std("member"), dim="step"
    ),
    "brier_score": lambda c: xs.brier_score(c(OBSERVED) > 0, (c(ENSEMBLE) > 0).mean("member")),
    "threshold_brier_score": lambda c: xs.threshold_brier_score(*members(c), [0, 1], dim="step"),
    "rps": lambda c: xs.rps(*members(c), EDGES[1:-1], dim="step"),
    "rank_histogram": lambda c: xs.rank_histogram(*members(c), dim="step", random_for_tied=False),
    "rank_histogram_with_ties": lambda c: xs.rank_histogram(*members(c), dim="step"),
    "contingency": lambda c: xs.Contingency(*pair(c), EDGES, EDGES, dim="step").heidke_score(),
    "reliability": lambda c: xs.reliability(
        c(OBSERVED, step=-1) > 0, (c(ENSEMBLE, step=-1) > 0).mean("member"), dim="step"
    ),
    "roc": lambda c: xs.roc(
        c(OBSERVED) > 0, (c(ENSEMBLE) > 0).mean("member"), np.linspace(0, 1, 4), dim="step"
    ),
    "sign_test": lambda c: xs.sign_test(
        c(FORECAST), c(ENSEMBLE).mean("member"), c(OBSERVED), time_dim="step", metric="mae"
    ),
}

test_call = comparison_of(CALLS)
