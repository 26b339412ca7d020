import cubed
import numpy as np
import pytest

from tests.lazy.algebra.cases import check, chunked, values
from torchcubed import lazy

EINSUMS = {
    "ij,jk": [(5, 4), (4, 3)],
    "tyx,y->t": [(3, 4, 5), (4,)],
    "ii": [(5, 5)],
    "iji,j->ji": [(4, 3, 4), (3,)],
    "...ij,...jk->k...i": [(2, 1, 3, 4), (3, 4, 2)],
    "ij,jk,kl,l->i": [(3, 4), (4, 5), (5, 2), (2,)],
    "abc,dcb->da": [(3, 2, 4), (2, 4, 2)],
    "ia,jb->ij": [(3, 2), (4, 3)],
    "ij,ij,j->": [(3, 1), (3, 4), (4,)],
    "ij,kj->ik": [(3, 0), (2, 0)],
    ",i": [(), (3,)],
    "Ba": [(2, 3)],
}
CASES = [
    *(("einsum", shapes, (subscripts,), {}) for subscripts, shapes in EINSUMS.items()),
    ("matmul", [(2, 5, 4), (4, 3)], (), {}),
    ("matmul", [(4,), (2, 4, 3)], (), {}),
    ("matmul", [(4,), (4,)], (), {}),
    ("dot", [(2, 3, 4), (2, 4, 3)], (), {}),
    ("dot", [(), (3,)], (), {}),
    ("inner", [(3, 4), (2, 4)], (), {}),
    ("outer", [(2, 3), (4,)], (), {}),
    ("tensordot", [(3, 4, 2), (4, 3, 3)], (), {"axes": ([1, 0], [0, -1])}),
    ("tensordot", [(3, 4), (3, 4)], (), {}),
    ("vecdot", [(4, 3), (4, 1)], (), {"axis": 0}),
    ("vdot", [(2, 3), (3, 2)], (), {}),
    ("kron", [(2, 3), (2, 2, 2)], (), {}),
    ("cross", [(3, 4), (3, 1)], (), {"axis": 0}),
]
DTYPES = ["bool", "int8", "uint16", "int64", "float16", "float32", "float64", "complex64"]


@pytest.mark.parametrize("seed", range(3))
def test_products_match_numpy(lazy_spec, seed):
    rng, spec, pairs = np.random.default_rng(seed), lazy_spec(), []
    for name, shapes, first, options in CASES:
        arrays = [values(rng, s, rng.choice(DTYPES[name == "cross" :])) for s in shapes]
        given = [
            x if i and rng.random() < 0.3 else chunked(rng, x, spec) for i, x in enumerate(arrays)
        ]
        result = getattr(lazy, name)(*first, *given, **options)
        pairs.append(((name, first), result, getattr(np, name)(*first, *arrays, **options)))
    check(pairs)


def test_subscripts_may_be_lists(lazy_spec):
    data = np.arange(6).reshape(2, 3)
    x = cubed.from_array(data, chunks=2, spec=lazy_spec())
    check([("lists", lazy.einsum(x, [..., 1], x, [0, 1], [0, ...]), data @ data.T)])


@pytest.mark.parametrize("subscripts", ["i,ij", "ij,ij->k", "ij,ij->ii", "ij", "ij,ji", "i.j,ij"])
def test_bad_subscripts_are_refused(lazy_spec, subscripts):
    x = cubed.ones((2, 3), spec=lazy_spec())
    with pytest.raises(ValueError, match=r"einsum|broadcast"):
        lazy.einsum(subscripts, x, x)


def test_a_result_larger_than_its_operands_is_cut_to_the_bound(lazy_spec):
    data = np.arange(1200.0).reshape(600, 2)
    x = cubed.from_array(data, chunks=(600, 2), spec=lazy_spec(allowed_mem="2MB"))
    check([("gram", lazy.inner(x, x), data @ data.T)])


def test_a_long_float32_sum_is_accurate(lazy_spec):
    x = cubed.from_array(np.full((200_000, 2), 0.1, "f4"), chunks=(50_000, 2), spec=lazy_spec())
    np.testing.assert_allclose(lazy.einsum("ij,ij->j", x, x).compute(), 2000, rtol=3e-7)
