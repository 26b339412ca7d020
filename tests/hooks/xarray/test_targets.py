"""The hooks find their targets, and say so when they don't."""

import importlib
import sys
import types

import pytest

from tests.support import run_python
from torchcubed.hooks import declaring


def test_every_target_is_where_its_hook_expects_it():
    for library in ("xarray", "cubed_xarray", "flox"):
        importlib.import_module(library)
    for each in declaring.HOOKS:
        importlib.import_module(each.target.partition(":")[0])
    assert declaring.PROBLEMS == []


@pytest.mark.parametrize(
    ("target", "parameters", "problem"),
    [
        ("library:gone", "x", "does not exist"),
        ("library.gone:double", "x", "does not exist"),
        ("library:double", "x, axis", r"takes \(x\), not \(x, axis\)"),
        ("library:number", "x", "is not a plain function"),
    ],
)
def test_a_target_that_has_changed_is_reported_and_left(monkeypatch, target, parameters, problem):
    library = types.ModuleType("library")
    library.double, library.number = lambda x: 2 * x, 3
    monkeypatch.setitem(sys.modules, "library", library)
    monkeypatch.setattr(declaring, "HOOKS", [])
    monkeypatch.setattr(declaring, "PROBLEMS", [])
    with pytest.warns(declaring.MovedTargetWarning, match=problem):
        declaring.hook(target, parameters)(lambda original, x: None)
    assert library.double(2) == 4
    declaring.hook("library:double", "x")(lambda original, x: original(x) + 1)
    assert library.double(2) == 5


def test_the_hooks_are_installed_when_a_worker_imports_one_of_their_modules_first():
    code = """
        import sys, torchcubed
        assert "xarray" not in sys.modules
        import torchcubed.hooks.xarray.reading
        from torchcubed.hooks.declaring import HOOKS, PROBLEMS
        print(len(HOOKS), PROBLEMS)
    """
    count, problems = run_python(code).split(maxsplit=1)
    assert int(count) > 40 and problems == "[]\n"
