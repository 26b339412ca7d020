import json
import re

import nbformat
import pytest

from notebooks.run import FOLDER, executed

NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
# The others need the `notebooks` extra or compile many kernels: `make notebooks` runs them.
QUICK = ["1-quick-start.ipynb", "2-climate-with-xarray.ipynb"]


def check_outputs(notebook):
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert all(output.output_type != "error" for output in outputs)
    assert any("<svg" in output.get("data", {}).get("text/html", "") for output in outputs)
    for output in outputs:
        shown = {kind: text for kind, text in output.get("data", {}).items() if kind != "image/png"}
        text = json.dumps([output.get("text"), shown])
        assert not re.search(r"(?<![\w<])/(tmp|root|home|work|Users|var)/|site-packages", text)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_stored_with_its_outputs_and_no_local_path(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    check_outputs(notebook)


@pytest.mark.parametrize("name", QUICK)
def test_the_quick_ones_run(name):
    before = (FOLDER / name).read_bytes()
    check_outputs(executed(FOLDER / name))
    assert (FOLDER / name).read_bytes() == before
