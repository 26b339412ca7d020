import numpy as np
from scores import categorical, continuous, probability, processing

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import ENSEMBLE, FORECAST, OBSERVED

WEIGHTS = np.cos(np.deg2rad(OBSERVED.lat))


def pair(c):
    return c(FORECAST), c(OBSERVED)


CALLS = {
    "rmse": lambda c: continuous.rmse(*pair(c), preserve_dims="step", weights=WEIGHTS),
    "kge": lambda c: continuous.kge(*pair(c), reduce_dims="step"),
    "quantile_score": lambda c: continuous.quantile_score(*pair(c), 0.9, reduce_dims=["step"]),
    "flip_flop": lambda c: continuous.flip_flop_index(c(FORECAST), "step"),
    "murphy": lambda c: continuous.murphy_score(
        *pair(c), [0.0, 1.0], functional="expectile", alpha=0.5
    ),
    "crps": lambda c: probability.crps_for_ensemble(c(ENSEMBLE, member=-1), c(OBSERVED), "member"),
    "brier": lambda c: probability.brier_score_for_ensemble(
        c(ENSEMBLE), c(OBSERVED), "member", [0, 1]
    ),
    "contingency": lambda c: (
        categorical.ThresholdEventOperator()
        .make_contingency_manager(*pair(c), event_threshold=0.5)
        .transform(preserve_dims="lat")
        .equitable_threat_score()
    ),
    "exceedance": lambda c: processing.proportion_exceeding(c(FORECAST), [0, 1]),
}

test_call = comparison_of(CALLS)
