import rasterio
from odc.geo import geom
from odc.geo import xr as odc

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import RASTER, STACK

SCENE, HEIGHTS = (odc.assign_crs(x, "EPSG:32633") for x in (STACK, RASTER))
CIRCLE = geom.point(500_400, 4_999_700, "EPSG:32633").buffer(250)
BANDS = SCENE[:3].assign_coords(z=["red", "green", "blue"]).to_dataset("z")


def through_a_cog(c):
    with rasterio.MemoryFile(c(HEIGHTS).odc.to_cog()) as file, file.open() as raster:
        return raster.read()


CALLS = {
    "reproject": lambda c: c(HEIGHTS).odc.reproject(HEIGHTS.odc.geobox.pad(3).zoom_out(0.5)),
    "reproject_a_stack": lambda c: c(SCENE.rename(z="time"), time=2).odc.reproject(
        "EPSG:32633", resolution=20, resampling="nearest"
    ),
    "reproject_a_dataset": lambda c: c(BANDS).odc.reproject(BANDS.odc.geobox[2:20, 3:25]),
    "mask": lambda c: c(SCENE).odc.mask(CIRCLE),
    "crop": lambda c: c(HEIGHTS).odc.crop(CIRCLE),
    "colorize": lambda c: c(HEIGHTS).odc.colorize("viridis", vmin=60, vmax=140),
    "to_rgba": lambda c: c(BANDS).odc.to_rgba(vmin=0, vmax=1),
    "zeros_of_a_geobox": lambda c: (
        c(HEIGHTS) + odc.xr_zeros(HEIGHTS.odc.geobox, chunks=None if c.in_memory else (7, 7))
    ),
    "to_cog": through_a_cog,
}

test_call = comparison_of(CALLS)
