"""Run the tests in Cubed's wheel with torchcubed as the backend. Arguments go to pytest."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FILES = [
    "test_array_api.py",
    "test_core.py",
    "test_groupby.py",
    "test_gufunc.py",
    "test_indexing.py",
    "test_inspection.py",
    "test_linalg.py",
    "test_ops.py",
    "test_random.py",
    "test_rechunk.py",
    "array/test_nan_functions.py",
    "array/test_overlap.py",
    "array/test_pad.py",
]


def run(arguments, files=FILES, **options):
    import cubed

    environment = os.environ | {
        "CUBED_BACKEND_ARRAY_API_MODULE": "torchcubed",
        "CUBED_SPEC__ALLOWED_MEM": "2GB",  # Cubed's default, which its tests expect
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    # Some of the tests write to the current directory.
    with tempfile.TemporaryDirectory() as scratch:
        # Under another name than "cubed.tests", their functions count as a user's and not Cubed's.
        folder = shutil.copytree(Path(cubed.__file__).parent / "tests", Path(scratch, "suite"))
        command = [sys.executable, "-m", "pytest", "-p", "tests.cubed_suite.plugin"]
        command += ["-c", os.devnull, "--rootdir", str(folder), "-p", "no:cacheprovider"]
        command += [*arguments, *(str(folder / name) for name in files)]
        return subprocess.run(command, cwd=scratch, env=environment, check=False, **options)


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]).returncode)
