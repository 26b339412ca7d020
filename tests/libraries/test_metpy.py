import pint
import pytest
from metpy import calc, constants
from metpy.units import units

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import HURS, TAS, WIND


@pytest.fixture(autouse=True)
def metpys_registry():
    """MetPy uses pint's default registry, which xclim replaces when it is imported."""
    previous = pint.get_application_registry().get()
    pint.set_application_registry(constants.P0._REGISTRY)
    yield
    pint.set_application_registry(previous)


def week(c, x):
    return c(x[:7], time=3)


CALLS = {
    "potential_temperature": lambda c: calc.potential_temperature(850 * units.hPa, week(c, TAS)),
    "dewpoint": lambda c: calc.dewpoint_from_relative_humidity(week(c, TAS), week(c, HURS)),
    "wind_speed": lambda c: calc.wind_speed(week(c, WIND), week(c, WIND).metpy.quantify() / 2),
    "wind_direction": lambda c: calc.wind_direction(week(c, WIND), week(c, WIND).roll(lon=1)),
    "heat_index": lambda c: calc.heat_index(week(c, TAS), week(c, HURS), mask_undefined=False),
    "convert_units": lambda c: week(c, TAS).metpy.convert_units("degC"),
    "vorticity": lambda c: calc.vorticity(week(c, WIND), week(c, WIND).roll(lon=1)),
    "first_derivative": lambda c: calc.first_derivative(week(c, TAS), axis="time"),
    "smooth": lambda c: calc.smooth_n_point(week(c, TAS), 5),
}

test_call = comparison_of(CALLS)
