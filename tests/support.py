"""Helpers that several test modules share."""

import os
import subprocess
import sys
import textwrap
from importlib.machinery import PathFinder
from pathlib import Path

import numpy as np
import zarr

ROOT = Path(__file__).resolve().parent.parent
LONG = os.environ.get("TORCHCUBED_LONG_TESTS") == "1"


def random(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).random(shape).astype(dtype)


def stored(path, data, chunks, **options):
    zarr.create_array(path, data=data, chunks=chunks, **options)
    return str(path)


def hide_packages(names):
    """From now on this process finds none of them, as if they were not installed."""

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            return None if name in names else super().find_spec(name, path, target)

    assert not sys.modules.keys() & set(names)
    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder


def python_command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run_python(code, *arguments, cwd=None, **variables):
    """Run code in a new process, which must succeed. Returns what it printed."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in variables.items()}
    done = subprocess.run(
        python_command(code, *arguments), env=environment, cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
