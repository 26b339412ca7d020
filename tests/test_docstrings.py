"""Every public function opens with an example, and every example in the package runs."""

import doctest
import inspect
import sys

import cubed
import numpy as np
import pytest
import torch

import torchcubed
from torchcubed import array_api, lazy

# The standard documents its own functions on computed arrays, and Cubed the ones that are Cubed's.
PUBLIC = {
    f"{namespace.__name__}.{name}": value
    for namespace in (torchcubed, lazy, lazy.linalg, lazy.fft, lazy.random)
    for name in namespace.__all__
    if namespace is not torchcubed or name == "Array" or name not in array_api.__all__
    if callable(value := getattr(namespace, name))
    if value.__module__.startswith("torchcubed") and not name.startswith("_")
}


def docstrings():
    """By text, because many functions have several names."""
    found = {inspect.getdoc(value): name for name, value in PUBLIC.items()}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torchcubed":
            for test in doctest.DocTestFinder().find(module):
                found.setdefault(inspect.cleandoc(test.docstring), test.name)
    return {name: text for text, name in found.items() if text and ">>>" in text}


def test_public_functions_open_with_an_example():
    paragraphs = {
        name: (inspect.getdoc(value) or "").split("\n\n") for name, value in PUBLIC.items()
    }
    late = [name for name, each in paragraphs.items() if ">>>" not in "".join(each[:2])]
    assert len(PUBLIC) > 300
    assert not late


@pytest.fixture
def run(make_spec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = dict(cubed=cubed, np=np, spec=make_spec(), torch=torch, torchcubed=torchcubed)

    def run(texts):
        runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
        for name, text in texts.items():
            runner.run(doctest.DocTestParser().get_doctest(text, names, name, None, None))
        assert not runner.failures
        assert runner.tries >= len(texts) > 0

    return run


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_examples_run(run):
    run({name: text for name, text in docstrings().items() if name != "torchcubed.precompile"})


@pytest.mark.slow
def test_the_example_that_compiles_runs(run):
    run({"precompile": inspect.getdoc(torchcubed.precompile)})
