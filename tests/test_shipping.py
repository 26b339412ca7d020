import ast
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
import zipfile

import pytest
import torch

from tests.support import LONG, ROOT
from tests.test_docs import README, examples


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A copy of what git tracks, as a repository, with the sdist and the wheel made from that."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes((ROOT / name).read_bytes())
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "Copy"]):
        run("git", *command, cwd=folder)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=folder)
    return folder


def test_the_wheel_holds_the_whole_package_and_nothing_else(built):
    (wheel,) = (built / "dist").glob("*.whl")
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = {str(path.relative_to(built)) for path in (built / "torchcubed").rglob("*.py")}
    assert shipped == sources | {"torchcubed/py.typed"}


def test_every_import_is_a_declared_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    imported = set()
    for path in (ROOT / "torchcubed").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {each.name.partition(".")[0] for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    extras = project["optional-dependencies"]
    requirements = project["dependencies"] + extras["xarray"] + extras["dask"]
    declared = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in requirements}
    # Imported only inside a notebook, and for `rolling_exp`, which xarray refuses without it, and
    # for a variable that netCDF4 itself has opened.
    known_to_be_there = {"IPython", "netCDF4", "numbagg", "torchcubed"}
    assert imported - declared - sys.stdlib_module_names == known_to_be_there


@pytest.mark.skipif(not LONG, reason="installs torch: run `make test-long`")
def test_the_examples_run_after_a_fresh_install(built, tmp_path):
    venv.create(tmp_path / "environment", with_pip=True)
    python = tmp_path / "environment" / "bin" / "python"
    install = (python, "-m", "pip", "install", "--no-compile")
    run(*install, f"torch=={torch.__version__.partition('+')[0]}")
    (sdist,), (wheel,) = ((built / "dist").glob(kind) for kind in ("*.tar.gz", "*.whl"))
    first_job = "\n".join(examples(ROOT / "docs" / "getting-started.md"))
    no_dask = "import importlib.util; assert not importlib.util.find_spec('dask')"
    readme = "\n".join([no_dask, *examples(README)])
    # The install with no extra comes first, because the others leave xarray behind.
    for requirement, program, mode in [
        (sdist, first_job, "eager"),
        (f"{wheel}[xarray]", readme, "compiled"),
        # Older versions of pip want a host in the URL.
        (f"torchcubed[xarray] @ git+file://localhost{built}", readme, "compiled"),
    ]:
        run(*install, requirement)
        assert mode in run(python, "-c", program, cwd=tempfile.mkdtemp(dir=tmp_path))
        run(python, "-m", "pip", "uninstall", "--yes", "torchcubed")
