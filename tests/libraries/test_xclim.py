from xclim import atmos, convert, ensembles, land
from xclim.compute import run_length, stats
from xclim.core import calendar, missing, units

from tests.libraries.comparing import NotLazy, comparison_of
from tests.libraries.samples import HURS, PR, TAS, TASMAX, TASMIN, WIND, daily
from torchcubed.array_api.declared_dtypes import LossyCast

FLOW = daily(
    "q", 50, 8, 20, units="m3 s-1", standard_name="water_volume_transport_in_river_channel"
)


def percentiles(x, per):
    return calendar.percentile_doy(x, per=per).sel(percentiles=per)


def models(c):
    return ensembles.create_ensemble(
        [c(x.rename("tas")).to_dataset() for x in (TAS, TASMIN, TASMAX)]
    )


def monthly_maxima(c):
    return c(TAS, time=-1).resample(time="MS").max(keep_attrs=True)


CALLS = {
    "tg_mean": lambda c: atmos.tg_mean(c(TAS), freq="MS"),
    "tx_max_in_summer": lambda c: atmos.tx_max(c(TASMAX), freq="YS", season="JJA"),
    "frost_days": lambda c: atmos.frost_days(c(TASMIN), freq="YS"),
    "growing_degree_days": lambda c: atmos.growing_degree_days(c(TAS), thresh="5 degC"),
    "growing_season_length": lambda c: atmos.growing_season_length(c(TAS)),
    "consecutive_dry_days": lambda c: atmos.maximum_consecutive_dry_days(c(PR)),
    "heat_wave_frequency": lambda c: atmos.heat_wave_frequency(
        c(TASMIN), c(TASMAX), thresh_tasmin="10 degC", thresh_tasmax="28 degC"
    ),
    "max_5_day_precipitation": lambda c: atmos.max_n_day_precipitation_amount(c(PR), window=5),
    "precip_accumulation": lambda c: atmos.precip_accumulation(c(PR), freq="QS-DEC"),
    "last_spring_frost": lambda c: atmos.last_spring_frost(c(TASMIN), thresh="0 degC"),
    "tx90p": lambda c: atmos.tx90p(c(TASMAX), percentiles(c(TASMAX), 90)),
    "cold_spell_duration": lambda c: atmos.cold_spell_duration_index(
        c(TASMIN), percentiles(c(TASMIN), 40), window=3
    ),
    "huglin_index": lambda c: atmos.huglin_index(c(TAS), c(TASMAX), lat=TAS.lat),
    "fire_weather": lambda c: tuple(
        atmos.cffwis_indices(*(c(x, time=-1) for x in (TAS, PR, WIND, HURS)), lat=TAS.lat)
    ),
    "spi": lambda c: atmos.standardized_precipitation_index(
        c(PR), freq="MS", window=3, dist="gamma", method="APP", fitkwargs={"floc": 0}
    ),
    "pet": lambda c: convert.potential_evapotranspiration(c(TASMIN), c(TASMAX), method="HG85"),
    "pet_thornthwaite": lambda c: convert.potential_evapotranspiration(tas=c(TAS), method="TW48"),
    "humidex": lambda c: convert.humidex(c(TAS), hurs=c(HURS)),
    "wind_chill": lambda c: convert.wind_chill_index(c(TAS), c(WIND)),
    "snowfall": lambda c: convert.snowfall_approximation(c(PR), c(TAS), method="brown"),
    "base_flow_index": lambda c: land.base_flow_index(c(FLOW)),
    "day_of_peak_flow": lambda c: land.rivo_max_doy(c(FLOW)),
    "convert_units": lambda c: units.convert_units_to(c(TAS), "degF"),
    "rate2amount": lambda c: units.rate2amount(c(PR)),
    "missing_wmo": lambda c: missing.missing_wmo(c(TAS), freq="YS"),
    "run_lengths": lambda c: run_length.rle(c(TAS) > 285),
    "find_events": lambda c: run_length.find_events(c(TAS)[:60] > 270, window=2).event_length,
    "fit": lambda c: stats.fit(monthly_maxima(c), "gumbel_r"),
    "return_levels": lambda c: stats.fa(monthly_maxima(c), t=[2, 20], dist="norm"),
    "ensemble_percentiles": lambda c: ensembles.ensemble_percentiles(models(c)),
    "ensemble_statistics": lambda c: ensembles.ensemble_mean_std_max_min(models(c)),
    "robustness": lambda c: ensembles.robustness_fractions(
        models(c).tas[:, -60:], models(c).tas[:, :60], test="ttest"
    ),
    "noleap": lambda c: atmos.tg_mean(c(TAS).convert_calendar("noleap"), freq="YS"),
}

test_call = comparison_of(
    CALLS,
    day_of_peak_flow=(NotLazy, "dt.dayofyear computes lazy times, to see whether one is NaT"),
    missing_wmo=(LossyCast, "it maps a function that returns floats, with a template of booleans"),
)
