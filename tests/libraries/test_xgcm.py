import numpy as np
import xarray as xr
import xgcm

from tests.libraries.comparing import comparison_of
from tests.libraries.samples import STACK

MESH = STACK.coords.to_dataset().assign_coords(
    x_left=STACK.x.values - 15, y_left=STACK.y.values + 15, z_outer=np.arange(7) - 0.5
)
MESH = MESH.assign_coords(dx=xr.full_like(MESH.x, 30), dz=1 + MESH.z / 4)
GRID = xgcm.Grid(
    MESH,
    coords={
        "X": {"center": "x", "left": "x_left"},
        "Y": {"center": "y", "left": "y_left"},
        "Z": {"center": "z", "outer": "z_outer"},
    },
    padding={"X": "periodic", "Y": "extend", "Z": "fill"},
    fill_value=0,
    metrics={("X",): ["dx"], ("Z",): ["dz"]},
    autoparse_metadata=False,
)
DENSITY = (STACK.fillna(0.4).cumsum("z")).rename("density")


def second_difference(a):
    return a[..., 2:] - 2 * a[..., 1:-1] + a[..., :-2]


CALLS = {
    "diff": lambda c: GRID.diff(c(STACK), "X"),
    "diff_of_whole_rows": lambda c: GRID.diff(c(STACK, x=-1), "X"),
    "interp": lambda c: GRID.interp(c(STACK), ["X", "Y"]),
    "interp_to_outer": lambda c: GRID.interp(c(STACK, z=-1), "Z"),
    "max": lambda c: GRID.max(c(STACK), "Y"),
    "laplacian": lambda c: GRID.diff(GRID.diff(c(STACK), "X"), "X"),
    "cumsum": lambda c: GRID.cumsum(c(STACK), "Z"),
    "integrate": lambda c: GRID.integrate(c(STACK), "Z"),
    "average": lambda c: GRID.average(c(STACK), ["X", "Z"]),
    "transform": lambda c: GRID.transform(
        c(STACK, z=-1), "Z", np.linspace(0.5, 2, 4), target_data=c(DENSITY, z=-1)
    ),
    "conservative_transform": lambda c: GRID.transform(
        c(STACK, z=-1),
        "Z",
        np.array([-0.5, 2, 5.5]),
        target_data=MESH.z_outer,
        method="conservative",
    ),
    "grid_ufunc": lambda c: GRID.apply_as_grid_ufunc(
        second_difference,
        c(STACK),
        axis=[["X"]],
        signature="(X:center)->(X:center)",
        padding_width={"X": (1, 1)},
        dask="allowed",
        map_overlap=not c.in_memory,
    ),
}

test_call = comparison_of(CALLS)
