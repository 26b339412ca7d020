"""Run the official array-api-tests, from the checkout named in ARRAY_API_TESTS_DIR.

With `--lazy` first they test `torchcubed.lazy`. Other arguments go to pytest, in the checkout:

    python -m tests.conformance.run array_api_tests/test_fft.py --max-examples 20
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Each element that a test looks at is a computation of its own, so there are few examples.
LAZY_EXAMPLES = 5
LAZY_VARIABLES = {
    "ARRAY_API_TESTS_MODULE": "torchcubed.lazy",
    "CUBED_SPEC__ARRAY_NAMESPACE": "torchcubed",
    "CUBED_SPEC__COMPILE": "False",
    "CUBED_SPEC__EXECUTOR_NAME": "single-threaded",
}


def checkout():
    named = os.environ.get("ARRAY_API_TESTS_DIR", "")
    path = Path(named).expanduser().resolve()
    if not named or not (path / "array_api_tests").is_dir():
        sys.exit(
            f"ARRAY_API_TESTS_DIR={named!r} is not a checkout of array-api-tests. Get one with\n"
            "  git clone --recurse-submodules https://github.com/data-apis/array-api-tests"
        )
    if not (path / "array-api" / "src").is_dir():
        sys.exit(f"{path} lacks its submodule: run `git submodule update --init` there")
    return path


def main(arguments):
    suite = checkout()
    if importlib.util.find_spec("pytest_jsonreport") is None:
        sys.exit("array-api-tests needs pytest-json-report: install it with pip")
    paths = [str(HERE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "ARRAY_API_TESTS_MODULE": "torchcubed",
        "ARRAY_API_TESTS_VERSION": "2025.12",
        "PYTHONPATH": os.pathsep.join(paths),
    }
    options = [
        "--max-examples=200",
        "--disable-deadline",
        f"--xfails-file={HERE / 'expected_failures.txt'}",
        "--override-ini=xfail_strict=true",
        "--override-ini=testpaths=array_api_tests",
    ]
    if arguments[:1] == ["--lazy"]:
        arguments, environment = arguments[1:], environment | LAZY_VARIABLES
        options += [f"--max-examples={LAZY_EXAMPLES}", "--hypothesis-derandomize"]
    command = [sys.executable, "-m", "pytest", *options, *arguments]
    return subprocess.run(command, cwd=suite, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
