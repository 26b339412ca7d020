"""Calls that are each right alone must also be right when the planner fuses them."""

import random

import pytest

from tests.programs import chains
from tests.programs.chains import CALLS, Chain, check, random_chain
from tests.programs.effort import LONG, SEED


def numbered(library, number):
    return random_chain(library, random.Random(f"{SEED} {library} {number}"))


@pytest.mark.parametrize("library", CALLS)
@pytest.mark.parametrize("number", range(1000 if LONG else 25))
def test_a_chain_gives_what_it_gives_in_memory(library, number):
    check(numbered(library, number)[0])


@pytest.mark.slow
@pytest.mark.parametrize("library", CALLS)
@pytest.mark.parametrize("number", range(25 if LONG else 1))
def test_a_compiled_chain_does_too(library, number):
    check(numbered(library, number)[0]._replace(compile=True))


@pytest.mark.parametrize("library", CALLS)
def test_every_call_finds_its_way_into_a_chain(library):
    """A call that fails in memory is passed over, so a mistyped template would never be tested."""
    unused = {template for family in CALLS[library].values() for template in family}
    for number in range(500):
        if not (unused := unused - set(numbered(library, number)[1])):
            break
    assert not unused


def test_a_wrong_value_fails_with_a_script_that_fails_again(monkeypatch):
    rechunk = lambda scope, x, chunks: x + (1e-6 if scope._spec else 0)  # noqa: E731
    monkeypatch.setattr(chains._Scope, "_rechunk", rechunk)
    code = "a = source(0, (12,), 'float64', (5,))\nv1 = rechunk(a, (3,))"
    with pytest.raises(AssertionError, match="Not equal to tolerance") as failure:
        check(Chain("numpy", code, ("v1",)))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        exec(failure.value.__notes__[-1].partition("\n")[2], {})
