import gsw

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import noise

SALT, HEAT = noise("SA", "z lat lon", 35, 0.3), noise("CT", "z lat lon", 10, 2)
PRESSURE = 100 * SALT.z

CALLS = {
    "density": lambda c: gsw.rho(c(SALT), c(HEAT), PRESSURE),
    "sigma0": lambda c: gsw.sigma0(c(SALT), c(HEAT)),
    "absolute_salinity": lambda c: gsw.SA_from_SP(c(SALT), PRESSURE, SALT.lon - 40, SALT.lat),
    "sound_speed": lambda c: gsw.sound_speed(c(SALT), c(HEAT), PRESSURE),
}

test_call = comparison_of(CALLS)
