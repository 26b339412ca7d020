"""The direct path for the arrays of netCDF and HDF5 files."""
