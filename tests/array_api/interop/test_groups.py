import flox.aggregations
import numpy as np
import pytest

import torchcubed as xp
from tests.array_api.compare import tier
from torchcubed.array_api.interop import users_code

LABELS = {
    "cyclic": (np.arange(40) + 5) % 12,
    "sorted": np.arange(40) // 7 * 2,
    "random": np.random.default_rng(0).integers(0, 70, 40),
    "single": np.full(40, 3),
}
FILLS = dict(sum=0, nansum=0, nanprod=1, max=-np.inf, nanmin=np.inf, nanmax=np.nan, nanlen=0)
FILLS |= dict(mean=np.nan, nanmean=np.nan, nanmedian=np.nan, any=False, all=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
@pytest.mark.parametrize("shape", [(40,), (40, 3, 2)])
def test_grouped_reductions_match_floxs_own(labels, shape):
    rng = np.random.default_rng(1)
    values = np.where(rng.random(shape) < 0.3, np.nan, rng.random(shape))
    for func, fill_value in FILLS.items():
        dtype = np.dtype({"nanlen": "int64", "any": "bool", "all": "bool"}.get(func, "float64"))
        options = dict(engine="numpy", func=func, axis=-1, size=71, fill_value=fill_value)
        data = values > 0.3 if dtype.kind == "b" else values
        with users_code(), tier("eager") as task:
            aggregate = flox.aggregations.generic_aggregate
            result = aggregate(xp.asarray(labels), xp.asarray(data).T, dtype=dtype, **options)
        assert type(result) is xp.Array
        assert not task.log.fallbacks
        expected = aggregate(labels, data.T, dtype=dtype, **options)
        np.testing.assert_allclose(np.array(result), expected, 1e-12, err_msg=func, strict=True)
