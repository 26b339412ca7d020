"""Files of every layout that the direct path reads."""

import h5py
import netCDF4
import numpy as np

SHAPE = (11, 12, 7)
WHOLE = tuple(slice(0, length) for length in SHAPE)
REGIONS = [WHOLE, np.s_[3:4, 0:12, 0:7], np.s_[2:11, 5:12, 1:6], np.s_[0:11, 4:5, 6:7]]
DEFLATED = {"compression": "gzip", "chunks": (4, 5, 3)}
H5PY = {
    "contiguous": {},
    "unfiltered": {"chunks": (4, 5, 3)},
    "deflated": DEFLATED,
    "shuffled": DEFLATED | {"shuffle": True},
    "maps": DEFLATED | {"shuffle": True, "chunks": (1, 12, 7)},
    "only-shuffled": {"shuffle": True, "chunks": (1, 4, 7)},
    "checksummed": DEFLATED | {"shuffle": True, "fletcher32": True},
    "only-checksummed": {"fletcher32": True, "chunks": (4, 5, 3)},
    "growing": DEFLATED | {"maxshape": (None, 12, 7)},
    "growing-with-room": DEFLATED | {"maxshape": (None, 30, 30)},
    "growing-everywhere": DEFLATED | {"maxshape": (None, None, None)},
    "with-room": DEFLATED | {"maxshape": (20, 20, 20)},
    "one-chunk": DEFLATED | {"chunks": SHAPE},
}
NETCDF = {
    "netcdf4": ("NETCDF4", {"zlib": True, "chunksizes": (4, 5, 3)}),
    "netcdf4-checksummed": ("NETCDF4", {"zlib": True, "fletcher32": True}),
    "classic": ("NETCDF3_CLASSIC", {}),
    "offset64": ("NETCDF3_64BIT_OFFSET", {}),
    "data64": ("NETCDF3_64BIT_DATA", {}),
}


def sample(dtype, shape=SHAPE):
    return np.random.default_rng(0).uniform(0, 100, shape).astype(dtype)


def write_hdf5(path, options, dtype="f4", libver=None):
    with h5py.File(path, "w", libver=libver) as file:
        file.create_dataset("v", data=sample(dtype), **options)
    return path


def write_netcdf(path, format, options, dtype="f4", unlimited=True, names=("before", "v")):
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.title, file.numbers = "odd", np.arange(3, dtype="i2")
        for name, length in zip("tyx", SHAPE, strict=True):
            file.createDimension(name, None if unlimited and name == "t" else length)
        for name in names:
            kind = dtype if name == "v" else "i1"
            variable = file.createVariable(name, kind, tuple("tyx"), **options)
            variable.units = "m"
            variable[:] = sample(kind)
    return path
