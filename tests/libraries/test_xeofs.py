import xeofs

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import noise

MODES = sum(
    noise(f"series {n}", "step", gaps=0) * noise(f"map {n}", "lat lon", gaps=0) / 4**n
    for n in range(4)
).rename("field")
WITH_SEA = MODES.where((MODES.lat > 40) | (MODES.lon > 0))


def fitted(c, field, **options):
    model = xeofs.single.EOF(n_modes=2, random_state=0, **options)
    return model.fit(c(field, lat=-1, lon=-1), dim="step")


def results(model):
    return abs(model.components()), abs(model.scores()), model.explained_variance_ratio()


CALLS = {
    "eof": lambda c: results(fitted(c, WITH_SEA, use_coslat=True)),
    "deferred_eof": lambda c: results(fitted(c, MODES, compute=False, check_nans=False)),
    "exact_eof": lambda c: results(
        fitted(c, MODES, compute=False, check_nans=False, solver="full")
    ),
    "projection": lambda c: abs(fitted(c, WITH_SEA).transform(c(WITH_SEA))),
}

test_call = comparison_of(CALLS)
