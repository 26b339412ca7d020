"""A generator's values follow from its seed alone, and have the distributions that they name."""

import collections
import random

import cubed
import numpy as np
import pytest
from scipy import stats

from torchcubed import lazy
from torchcubed.lazy.random import default_rng

DRAWS = {
    "random": lambda rng, **how: rng.random((12, 10), "float32", **how),
    "uniform": lambda rng, **how: rng.uniform(np.arange(10), 20, (12, 10), **how),
    "normal": lambda rng, **how: rng.normal(3, np.ones((12, 10)), **how),
    "integers": lambda rng, **how: rng.integers(-(2**62), 2**62, (12, 10), **how),
    "choice": lambda rng, **how: rng.choice([5, 7, 9], (12, 10), p=[0.5, 0.3, 0.2], **how),
    "distinct": lambda rng, **how: rng.choice(500, (12, 10), replace=False, **how),
    "permutation": lambda rng, **how: rng.permutation(np.arange(120).reshape(12, 10), **how),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_only_the_seed_decides(draw, lazy_spec):
    spec, rng = lazy_spec(), default_rng(1)
    with cubed.raise_if_computes():
        first, second = (draw(rng, chunks=((5, 1, 6), (4, 6)), spec=spec) for _ in range(2))
    assert first.chunks == ((5, 1, 6), (4, 6))
    again = draw(default_rng(1), spec=lazy_spec(executor_name="threads", allowed_mem="50MB"))
    other = draw(default_rng(2), spec=spec)
    values, second, other = cubed.compute(first, second, other)
    np.testing.assert_array_equal(values, again.compute())
    assert (values != second).mean() > 0.4 < (values != other).mean()
    theirs = draw(np.random.default_rng(0))
    assert (values.shape, values.dtype) == (theirs.shape, theirs.dtype)


def test_the_distributions(lazy_spec):
    rng, how = default_rng(0), {"size": (200, 100), "chunks": (70, 100), "spec": lazy_spec()}
    drawn = rng.random(**how), rng.uniform(-2, 6, **how), rng.normal(5, 3, **how)
    drawn += rng.standard_normal(dtype="float32", **how), rng.integers(3 << 62, dtype="u8", **how)
    laws = stats.uniform(), stats.uniform(-2, 8), stats.norm(5, 3), stats.norm()
    samples = np.array([np.asarray(x, float).ravel() for x in cubed.compute(*drawn)])
    for sample, law in zip(samples, [*laws, stats.uniform(0, 3.0 * 2**62)], strict=True):
        assert stats.kstest(sample, law.cdf).pvalue > 0.001
    neighbours = np.roll(samples[0], 1), np.roll(samples[0], 100)
    assert np.abs(np.corrcoef([*samples, *neighbours]) - np.eye(7)).max() < 0.03


def test_integers_reach_their_bounds(lazy_spec):
    rng, how = default_rng(0), {"spec": lazy_spec()}
    values = rng.integers([-128, 125], [-126, 127], (99, 2), "int8", endpoint=True, **how).compute()
    assert [set(each) for each in values.T.tolist()] == [{-128, -127, -126}, {125, 126, 127}]
    assert set(rng.integers(2, size=50, dtype=bool, **how).tolist()) == {False, True}
    whole = rng.integers(-(2**63), 2**63, 200, **how).tolist()
    assert min(whole) < -(2**62) and max(whole) > 2**62
    assert rng.integers(4, 5, **how).tolist() == 4
    assert rng.normal(size=(0, 3), **how).compute().shape == (0, 3)


def test_choices_and_permutations(lazy_spec):
    spec = lazy_spec()
    rng, how, p = default_rng(0), {"spec": spec}, [0.7, 0, 0.1, 0.2]
    counts = collections.Counter(rng.choice(list("abcd"), 4000, p=p, **how).tolist())
    assert [counts[each] / 4000 for each in "abcd"] == pytest.approx(p, abs=0.03)
    assert "b" not in counts
    assert sorted(rng.choice(4, 3, False, lazy.asarray(p, spec=spec)).tolist()) == [0, 2, 3]
    heavy = np.repeat([9, 1], 2000) / 20000
    assert (rng.choice(4000, 200, False, heavy, **how) < 2000).mean() > 0.8
    assert len(set(rng.choice(10**5, 70000, False, **how).tolist())) == 70000
    assert sorted(rng.permutation(50, **how).tolist()) == list(range(50))
    x = lazy.from_array(np.arange(40).reshape(2, 20), 7, spec=spec)
    top, bottom = rng.permutation(x, axis=1).compute()
    assert sorted(top) == list(range(20)) != list(top) and (bottom - top == 20).all()
    assert rng.choice(x, (3, 4), axis=1).compute().shape == (2, 3, 4)
    assert rng.choice([8], **how).tolist() == 8


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.random(3, "int32"),
        lambda rng: rng.normal(0, -1),
        lambda rng: rng.normal([1, 2], size=3),
        lambda rng: rng.uniform(np.ones((2, 3)), 2, size=3),
        lambda rng: rng.integers(3, 3),
        lambda rng: rng.integers(300, dtype="uint8"),
        lambda rng: rng.choice(0),
        lambda rng: rng.choice(3, 4, replace=False),
        lambda rng: rng.choice(3, 3, replace=False, p=[0.5, 0.5, 0]),
        lambda rng: rng.choice(2, p=[0.5, 0.6]),
        lambda rng: rng.choice(2, p=[1]),
    ],
)
def test_what_numpy_refuses_is_refused(draw):
    with pytest.raises((TypeError, ValueError)) as theirs:
        draw(np.random.default_rng(0))
    with pytest.raises(theirs.type):
        draw(default_rng(0))


def test_the_modules_functions_follow_its_seed_or_else_pythons(lazy_spec):
    def after(seed, value):
        seed(value)
        return lazy.random.randint(0, 10**9, size=3, spec=lazy_spec()).tolist()

    assert after(lazy.random.seed, 1) == after(lazy.random.seed, 1) != after(lazy.random.seed, 2)
    lazy.random.seed()
    assert after(random.seed, 1) == after(random.seed, 1) != after(random.seed, None)
