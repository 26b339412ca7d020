import tempfile
import threading

import numpy as np
import rioxarray
from rioxarray.merge import merge_arrays
from shapely import Point

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import STACK

SCENE = STACK.rio.write_crs(32633).rio.write_nodata(np.nan)
CIRCLE = [Point(500_400, 4_999_700).buffer(250)]
FOLDER = tempfile.TemporaryDirectory()


def opened(c):
    SCENE.rio.to_raster(path := tempfile.mkstemp(".tif", dir=FOLDER.name)[1])
    chunks = None if c.in_memory else {"band": 2, "y": 10, "x": 12}
    return rioxarray.open_rasterio(path, chunks=chunks, masked=True)


def written(c, **options):
    path = tempfile.mkstemp(".tif", dir=FOLDER.name)[1]
    (c(SCENE) * 2).rio.to_raster(path, tiled=True, **options)
    with rioxarray.open_rasterio(path) as raster:
        return raster.load()


CALLS = {
    "clip": lambda c: c(SCENE).rio.clip(CIRCLE),
    "clip_box": lambda c: c(SCENE).rio.clip_box(500_100, 4_999_500, 500_600, 4_999_900),
    "pad_box": lambda c: c(SCENE).rio.pad_box(499_900, 4_999_200, 501_000, 5_000_100),
    "reproject": lambda c: c(SCENE).rio.reproject("EPSG:4326"),
    "interpolate_na": lambda c: c(SCENE).rio.interpolate_na(),
    "merge": lambda c: merge_arrays([c(SCENE)[:, :12], c(SCENE)[:, 10:]]),
    "open_rasterio": lambda c: opened(c).mean("band") - c(SCENE).max("z"),
    "to_raster": written,
    "to_raster_by_chunks": lambda c: written(c, lock=threading.Lock()),
}

test_call = comparison_of(CALLS)
