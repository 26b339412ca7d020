import os
import re

import numpy as np
import pytest
import torch
import xarray as xr
import zarr

from tests.support import ROOT, run_python

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
# What the tests have, and `pip install torchcubed[xarray]` does not bring.
NOT_IN_THE_EXTRA = (
    "bottleneck cftime dask distributed h5netcdf matplotlib netCDF4 numba numbagg pint sparse"
)


def examples(page):
    """Those marked `python notest` need a GPU, a cluster or a download."""
    found = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    return [example.replace('device="cuda"', 'device="cpu"') for example in found]


def run_examples(page):
    names = {"__name__": "example"}
    with xr.set_options(chunk_manager="dask"):  # which undoes an example's own choice at the end
        for example in examples(page):
            exec(compile(example, page.name, "exec"), names)
    return names


@pytest.mark.parametrize("page", list(filter(examples, PAGES[1:])), ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples(page).keys() & {"torchcubed", "xp"}


@pytest.mark.slow
def test_the_readmes_examples_do_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples(README)
    values = names["values"]

    found = xr.load_dataset("anomaly.zarr", engine="zarr", consolidated=False).t
    months = found.copy(data=values).groupby("time.month")
    np.testing.assert_allclose(found, months - months.mean(), atol=1e-5)

    np.testing.assert_allclose(names["result"], np.sqrt(values * values + 1).mean(0), rtol=1e-5)
    assert {chunk.mode for chunk in names["report"].chunks} == {"compiled"}

    classes = zarr.open_array("classes.zarr")[:]
    assert classes.shape == (596, 796)
    assert (classes == names["model"](torch.ones(3, 5, 5)).argmax().item()).all()


@pytest.mark.slow
def test_the_xarray_examples_need_only_the_xarray_extra(tmp_path):
    programs = []
    for page in PAGES:
        found = examples(page)[: 1 if page == README else None]
        if "import xarray" in (program := "\n".join(found)):
            programs.append(program)
    code = f"""
        import os, sys, tempfile
        from tests.support import hide_packages
        hide_packages({NOT_IN_THE_EXTRA.split()})
        for program in sys.argv[1:]:
            os.chdir(tempfile.mkdtemp(dir={str(tmp_path)!r}))
            exec(program, {{}})
    """
    assert len(programs) >= 2
    run_python(code, *programs)


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text()
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert os.path.exists(target)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
