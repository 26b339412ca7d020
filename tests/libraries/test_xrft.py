import xrft

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import STACK

FIELD = STACK.fillna(0.4).where(STACK.z != 1).sortby("y")
OTHER = FIELD.roll(x=2)


def maps(c, field=FIELD):
    return c(field, y=-1, x=-1)


CALLS = {
    "fft": lambda c: xrft.fft(c(FIELD, x=-1), dim="x"),
    "real_fft": lambda c: xrft.fft(maps(c), dim=["y", "x"], real_dim="x"),
    "round_trip": lambda c: xrft.ifft(xrft.fft(c(FIELD, x=-1), dim="x"), dim="freq_x"),
    "power_spectrum": lambda c: xrft.power_spectrum(
        maps(c), dim=["y", "x"], window="hann", detrend="constant"
    ),
    "cross_spectrum": lambda c: xrft.cross_spectrum(maps(c), maps(c, OTHER), dim="x"),
    "isotropic_spectrum": lambda c: xrft.isotropic_power_spectrum(
        maps(c, FIELD.fillna(0)), dim=["y", "x"], truncate=False
    ),
    "detrend": lambda c: xrft.detrend(c(FIELD.fillna(0), x=-1), "x", "linear"),
    "detrend_a_plane": lambda c: xrft.detrend(maps(c), ["y", "x"], "linear"),
    "pad": lambda c: xrft.pad(c(FIELD), x=3, y=2),
}

test_call = comparison_of(CALLS)
