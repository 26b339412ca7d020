import flox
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
FILLS = dict(sum=0, nansum=0, nanprod=1, max=-np.inf, nanmin=np.inf, nanmax=np.nan, count=0)
FILLS |= dict(mean=np.nan, nanmean=np.nan, nanmedian=np.nan, any=False, all=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
@pytest.mark.parametrize("shape", [(40,), (40, 3, 2)])
@pytest.mark.parametrize("engine", ["numpy", "flox"])
def test_flox_in_a_chunk_function_gives_its_own_answers(labels, shape, engine):
    rng = np.random.default_rng(1)
    values = np.where(rng.random(shape) < 0.3, np.nan, rng.random(shape))
    for func, fill_value in FILLS.items():
        options = dict(engine=engine, func=func, fill_value=fill_value)
        options["expected_groups"] = np.arange(71)
        data = values > 0.3 if func in ("any", "all") else values
        with users_code(), tier("eager"):
            result, _ = flox.groupby_reduce(xp.asarray(data).T, xp.asarray(labels), **options)
        expected, _ = flox.groupby_reduce(data.T, labels, **options)
        np.testing.assert_allclose(np.array(result), expected, 1e-12, err_msg=func, strict=True)
