"""Every change to Cubed, xarray, flox and zarr."""
