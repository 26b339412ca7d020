"""Run Dask's installed array tests with `torchcubed.lazy` in place of `dask.array`.

Arguments go to pytest.
"""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SUBJECTS = """
    array_core array_function creation fft gufunc linalg overlap percentiles rechunk reductions
    reshape routines slicing ufunc
"""


def run(arguments):
    folder = Path(find_spec("dask").origin).parent / "array" / "tests"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-p", "tests.dask_suite.plugin"]
    command += ["-c", os.devnull, "--rootdir", str(folder), "--noconftest", "-p", "dask.conftest"]
    command += ["-p", "no:cacheprovider", "-q", "--tb=no", "-rN", "--disable-warnings"]
    command += ["-m", "not network and not slow", *arguments]
    command += [str(folder / f"test_{subject}.py") for subject in SUBJECTS.split()]
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"PYTHONPATH": path}
        return subprocess.run(command, cwd=scratch, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]))
