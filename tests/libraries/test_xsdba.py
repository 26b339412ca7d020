import xsdba
from xsdba import detrending, measures, processing, properties

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import TAS, TASMAX, TASMIN


def series(c, *arrays):
    return [c(x.convert_calendar("noleap"), time=-1) for x in arrays or (TAS, TASMIN, TASMAX)]


def adjusted(method, adjusting=None, **training):
    def call(c):
        reference, historical, simulated = series(c)
        return method.train(reference, historical, **training).adjust(simulated, **adjusting or {})

    return call


def detrended(method):
    return lambda c: method.fit(*series(c, TAS)).detrend(*series(c, TAS))


CALLS = {
    "eqm": adjusted(xsdba.EmpiricalQuantileMapping, nquantiles=10, group="time"),
    "eqm_by_month": adjusted(
        xsdba.EmpiricalQuantileMapping, {"interp": "linear"}, nquantiles=10, group="time.month"
    ),
    "dqm": adjusted(xsdba.DetrendedQuantileMapping, nquantiles=10, group="time.season"),
    "qdm": adjusted(xsdba.QuantileDeltaMapping, nquantiles=10, kind="*", group="time"),
    "scaling": adjusted(xsdba.Scaling, group="time.month"),
    "loci": adjusted(xsdba.LOCI, group="time", thresh="280 K"),
    "polynomial_trend": detrended(detrending.PolyDetrend(degree=1, group="time")),
    "rolling_trend": detrended(detrending.RollingMeanDetrend(group="time", win=15)),
    "normalize": lambda c: processing.normalize(*series(c, TAS), group="time.month"),
    "standardize": lambda c: processing.standardize(*series(c, TAS)),
    "reordering": lambda c: processing.reordering(*series(c, TAS, TASMIN)),
    "skewness": lambda c: properties.skewness(*series(c, TAS), group="time.season"),
    "spell_lengths": lambda c: properties.spell_length_distribution(
        *series(c, TAS), thresh="285 K"
    ),
    "annual_cycle": lambda c: properties.annual_cycle_amplitude(*series(c, TAS)),
    "rmse": lambda c: measures.rmse(*series(c, TAS, TASMIN)),
    "grouper": lambda c: xsdba.Grouper("time.dayofyear", window=5).apply("mean", *series(c, TAS)),
}

test_call = comparison_of(CALLS)
