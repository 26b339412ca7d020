"""A job imports only what it uses."""

import pytest

from tests.support import run_python


@pytest.mark.slow
def test_a_small_xarray_job_imports_only_what_it_uses(tmp_path):
    code = """
        from tests.support import hide_packages
        hide_packages(["sparse"])  # flox imports it if it is installed, and with it numba
        import gc, sys, numpy as np, xarray as xr, cubed, torchcubed

        def loaded():
            heavy = "dask.array numba numbagg numpy_groupies rich scipy sympy torch._dynamo"
            return [name for name in heavy.split() if name in sys.modules]

        assert gc.isenabled() and gc.get_freeze_count() < 10_000 and not loaded(), loaded()
        held = xr.Dataset({"v": ("t", [1.0, 2, 3, 6])}, {"g": ("t", [0, 0, 1, 1])})
        held.to_zarr("in")
        ours = {"spec": cubed.Spec(array_namespace=torchcubed)}
        ds = xr.open_zarr("in", chunked_array_type="cubed", from_array_kwargs=ours)
        (ds - ds.mean()).to_zarr("out")
        assert ds.assign_coords(t=[0, 1, 2, 3]).interp(t=[2.5]).v.values.tolist() == [4.5]
        assert not loaded(), loaded()
        assert ds.groupby(held.g).mean().v.values.tolist() == [1.5, 4.5]
        assert set(loaded()) <= {"dask.array", "scipy"}, loaded()  # which flox itself needs

        # What was put off still works, and a module that comes late is hooked.
        assert held.groupby("g").mean(engine="numpy").v.values.tolist() == [1.5, 4.5]
        manager = xr.namedarray.parallelcompat.guess_chunkmanager("dask")
        assert isinstance(held.chunk().v.data, manager.array_cls)
        assert ds.v.rolling(t=2).sum().values[1:].tolist() == [3, 5, 9]
        method = xr.computation.rolling.DataArrayRolling._array_reduce
        assert "_torchcubed_hook" in method.__kwdefaults__
    """
    run_python(code, cwd=tmp_path)
