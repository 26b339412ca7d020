"""Reports and explanations speak of the user's paths, variables and calls."""

import cubed
import numpy as np
import pytest
import xarray as xr
import zarr

import torchcubed
from tests.diagnostics.pages import parsed, text_of
from tests.support import stored
from torchcubed.diagnostics.naming import _short_paths

VALUES = np.arange(48.0).reshape(6, 8)


@pytest.mark.parametrize("call", ["cubed.std(x, axis=0)", "np.std(x, axis=0)", "x.std(axis=0)"])
def test_a_report_names_the_call_the_variable_and_the_path(make_spec, tmp_path, call):
    names = {"cubed": cubed, "np": np, "target": str(tmp_path / "scores.zarr")}
    names["x"] = cubed.from_zarr(stored(tmp_path / "in.zarr", VALUES, (2, 8)), spec=make_spec())
    with torchcubed.Report() as report:
        exec(f"spread = {call}\ncubed.to_zarr(x / spread, target)", names)
    for text in (str(report), text_of(parsed(report))):
        assert "spread: std" in text and "scores.zarr: divide, to_zarr" in text
        assert not any(word in text for word in ("sqrt", "array-", str(tmp_path)))


def test_xarrays_variables_and_stores(make_spec, tmp_path):
    xr.Dataset({"t": (("a", "b"), VALUES)}).to_zarr(tmp_path / "in.zarr", consolidated=False)
    opening = {"chunked_array_type": "cubed", "from_array_kwargs": {"spec": make_spec()}}
    ds = xr.open_zarr(tmp_path / "in.zarr", consolidated=False, **opening)
    totals = ds.sum("a")
    plan = repr(torchcubed.explain(totals))
    assert "of in.zarr/t\n" in plan and "of totals.t, to Zarr" in plan
    with torchcubed.Report() as report:
        totals.to_zarr(tmp_path / "out", consolidated=False)
    assert "out/t: sum, to_zarr" in str(report)


def test_stores_of_one_name_are_told_apart(make_spec, tmp_path):
    paths = [stored(tmp_path / year / "x.zarr", VALUES, (2, 8)) for year in ("2019", "2020")]
    a, b = (cubed.from_zarr(path, spec=make_spec()) for path in paths)
    plan = repr(torchcubed.explain(a - b))
    assert "of 2019/x.zarr\n" in plan and "of 2020/x.zarr\n" in plan


def test_a_url_loses_its_password_and_its_signature():
    url = "https://me:password@localhost/data/x.zarr?signature=secret"
    target = cubed.storage.zarr.LazyZarrArray(url, (1,), "f4", (1,))
    assert _short_paths({"a": target, "b": zarr.zeros(1)}) == {"a": "x.zarr"}


def test_a_lazy_array_shows_its_device(make_spec):
    y = cubed.from_array(VALUES, chunks=(2, 8), spec=make_spec(device="cpu")) + 1
    assert "device=cpu" in repr(y)
    assert "on cpu" in y._repr_html_() and "np.ndarray" not in y._repr_html_()


def test_xarrays_own_moves_are_left_out(make_spec):
    da = xr.DataArray(VALUES, dims=("a", "b")).chunk(a=2, from_array_kwargs={"spec": make_spec()})
    anomaly = da - da.mean("b")
    with torchcubed.Report() as report:
        anomaly.compute()
    assert "anomaly: chunk, mean, subtract (3 chunks)" in str(report)


def test_an_explanation_numbers_its_steps_and_shows_no_internal_name(make_spec, tmp_path):
    x = cubed.from_zarr(stored(tmp_path / "in.zarr", VALUES, (2, 8)), spec=make_spec())
    anomaly = x - x.mean()
    plan = torchcubed.explain(anomaly)
    for text in (repr(plan), text_of(parsed(plan))):
        assert "Step 1: partial mean" in text and "of mean (step 2)" in text
        assert "Step 3: anomaly: subtract" in text
        assert "op-" not in text and "array-" not in text
    assert "<th>Chunks</th><td>3</td>" in x._repr_html_()
