"""Dask's dataframes, which need packages that the project's own environment lacks."""

import dask.dataframe as dd
import pandas as pd

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import RASTER


def table(c):
    return (pd.DataFrame if c.in_memory else dd.from_dask_array)(c(RASTER, x=-1).data)


def long_table(c):
    held = c(RASTER).to_dataset()
    return held.to_dataframe().reset_index() if c.in_memory else held.to_dask_dataframe()


CALLS = {
    "from_dask_array": lambda c: table(c).mean(),
    "to_dask_dataframe": lambda c: long_table(c).groupby("y").elevation.max().sum(),
}

test_call = comparison_of(CALLS)
