"""Run xarray's installed tests with and without importing torchcubed, and compare the outcomes.

Arguments go to pytest.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FILES = [
    "test_computation.py",
    "test_weighted.py",
    "test_groupby.py",
    "test_rolling.py",
    "test_coarsen.py",
    "test_interp.py",
    "test_missing.py",
    "test_dask.py",
]


def outcomes(arguments, files=FILES):
    """How each test ended, and the files that its warnings name."""
    folder = Path(find_spec("xarray").origin).parent / "tests"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "0"}
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch, "outcomes.json")
        command = [sys.executable, "-m", "pytest", "-p", "tests.xarray_suite.plugin"]
        command += ["-c", os.devnull, "--rootdir", str(folder), "-p", "no:cacheprovider"]
        command += ["-q", "--tb=no", "--disable-warnings", "-m", "not network and not flaky"]
        command += [f"--outcomes={written}", *arguments, *(str(folder / name) for name in files)]
        status = subprocess.run(command, cwd=scratch, env=environment, check=False).returncode
        if status > 1:  # 1 says that some test failed, as it may without torchcubed too
            sys.exit(f"pytest did not finish xarray's tests: its exit status is {status}")
        return json.loads(written.read_text())


def compare(plain, imported):
    """Print the tests that end differently. Returns the exit status."""
    names = sorted(plain.keys() | imported.keys())
    changed = [name for name in names if plain.get(name) != imported.get(name)]
    for name in changed:
        print(name, f"without: {plain.get(name)}", f"with: {imported.get(name)}", sep="\n    ")
    passed = sum("call passed" in events for events in plain.values())
    print(f"{passed} of {len(names)} tests pass, and importing torchcubed changes {len(changed)}")
    return int(bool(changed) or not passed)


if __name__ == "__main__":
    # One process for each side: under xdist, a warning given once would move between tests.
    with ThreadPoolExecutor(2) as pool:
        sides = pool.map(outcomes, [sys.argv[1:], ["--import-torchcubed", *sys.argv[1:]]])
        sys.exit(compare(*sides))
