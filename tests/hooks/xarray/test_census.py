"""Each of xarray's calls stays lazy, stays on torch, and gives what it gives in memory."""

import ast
import pickle

import pytest

from tests.hooks.xarray import census
from tests.support import ROOT, run_python

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
OPTIONAL = ["bottleneck", "dask", "distributed", "numba", "numbagg", "opt_einsum", "sparse"]


@pytest.fixture(scope="module")
def expected():
    found = {}

    def of(line):
        if line not in found:
            found[line] = census.in_memory(line)
        return found[line]

    return of


def test_the_census_is_broad():
    bodies = [ast.parse(line.code, mode="eval").body for line in census.LINES if line.uses_flox]
    assert sum(len(getattr(body, "elts", [body])) for body in bodies) > 400


@pytest.mark.parametrize("line", census.LINES, ids=str)
def test_call(line, lazy_spec, expected):
    census.check(line, lazy_spec(), expected(line))


@pytest.mark.slow
def test_no_call_needs_dask_or_another_optional_library(expected, tmp_path):
    """The answers come from this process, since xarray in memory lacks some without bottleneck."""
    (tmp_path / "answers").write_bytes(pickle.dumps(list(map(expected, census.LINES))))
    code = f"""
        import pathlib, pickle, sys, warnings
        from tests.support import hide_packages
        hide_packages({OPTIONAL})
        import cubed, torchcubed
        from tests.hooks.xarray import census
        warnings.simplefilter("ignore", RuntimeWarning)
        options = dict(allowed_mem="500MB", compile=False, executor_name="single-threaded")
        spec = cubed.Spec(sys.argv[1], array_namespace=torchcubed, **options)
        answers = pickle.loads(pathlib.Path(sys.argv[1], "answers").read_bytes())
        for line, answer in zip(census.LINES, answers, strict=True):
            try:
                census.check(line, spec, answer)
            except Exception as error:
                print(line, repr(error)[:300])
    """
    assert run_python(code, tmp_path, cwd=ROOT) == ""
