import cf_xarray  # noqa: F401

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import OBSERVED, TAS

FIELD = TAS.cf.guess_coord_axis()
FLAGS = (OBSERVED.fillna(0).clip(-1, 1).round() + 1).astype("uint8")
FLAGS.attrs = {"flag_values": [0, 1, 2], "flag_meanings": "low middle high"}

CALLS = {
    "mean": lambda c: c(FIELD).cf.mean(["latitude", "longitude"]),
    "groupby": lambda c: c(FIELD).cf.groupby("T.season").mean(),
    "differentiate": lambda c: c(FIELD, lat=-1).cf.differentiate("latitude"),
    "flags": lambda c: c(FLAGS).cf.isin(["low", "high"]),
}

test_call = comparison_of(CALLS)
