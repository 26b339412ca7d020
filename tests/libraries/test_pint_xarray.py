import numpy as np
import pint
import pint_xarray
import xarray as xr

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import WIND

SPEED = WIND[:40].drop_attrs().assign_attrs(units="m/s")
# MetPy replaces pint's default registry when it is imported.
UNITS = pint_xarray.setup_registry(pint.UnitRegistry())


def speed(c):
    return c(SPEED, time=15).pint.quantify(unit_registry=UNITS)


CALLS = {
    "to": lambda c: speed(c).pint.to("km/h"),
    "dequantify": lambda c: (speed(c) ** 2 / 2).pint.dequantify(),
    "mixed_units": lambda c: speed(c) + speed(c).pint.to("knot"),
    "mean": lambda c: speed(c).mean("time"),
    "sum": lambda c: speed(c).sum("time"),
    "std": lambda c: speed(c).std("time"),
    "where": lambda c: speed(c).where(speed(c) > 10 * UNITS("km/h")),
    "full_like": lambda c: xr.full_like(speed(c), 2.0),
    "integrate": lambda c: speed(c).integrate("lat"),
    "concat": lambda c: xr.concat([speed(c), speed(c).pint.to("km/h")], "run"),
    "coarsen": lambda c: speed(c).coarsen(time=4).max(),
    "weighted": lambda c: speed(c).weighted(np.cos(np.deg2rad(SPEED.lat))).mean("lat"),
    "interp": lambda c: speed(c).pint.interp(lat=[42.0, 47.0]),
    "ffill": lambda c: speed(c).pint.ffill("lon"),
    "cumsum": lambda c: speed(c).cumsum("time"),
    "sqrt": lambda c: np.sqrt(speed(c)).diff("time"),
}

test_call = comparison_of(CALLS)
