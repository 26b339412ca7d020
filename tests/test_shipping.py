import os
import subprocess
import sys
import venv
import zipfile

import pytest
import torch

from tests.support import LONG, ROOT
from tests.test_docs import examples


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


@pytest.mark.skipif(not LONG, reason="installs torch three times: run `make test-long`")
@pytest.mark.parametrize("kind", ["*.whl", "*.tar.gz", "git"])
def test_the_readmes_example_runs_after_a_fresh_install(built, tmp_path, kind):
    venv.create(tmp_path / "environment", with_pip=True)
    python = tmp_path / "environment" / "bin" / "python"
    source = f"git+{built.as_uri()}" if kind == "git" else next((built / "dist").glob(kind))
    run(python, "-m", "pip", "install", f"torch=={torch.__version__.partition('+')[0]}")
    run(python, "-m", "pip", "install", source)
    (example,) = examples(ROOT / "README.md")
    assert "eager" in run(python, "-c", example, cwd=tmp_path)
