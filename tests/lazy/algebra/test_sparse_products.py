"""Products with a sparse operand are lazy, run on torch, and never make it dense."""

import cubed
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sparse
import torch
import xarray as xr

import torchcubed
from torchcubed import lazy


def numbers(shape, dtype="float64", share=1.0):
    rng = np.random.default_rng(len(shape))
    return (rng.integers(1, 5, shape) * (rng.random(shape) < share)).astype(dtype)


@pytest.mark.parametrize(
    "kind",
    [
        sparse.COO,
        sparse.GCXS,
        scipy.sparse.csr_matrix,
        scipy.sparse.csc_array,
        lambda w: torch.tensor(w).to_sparse(),
    ],
)
def test_each_product_takes_each_librarys_arrays(kind, lazy_spec):
    a, w = numbers((5, 6)), numbers((6, 4), share=0.4)
    x, weights = lazy.from_array(a, (2, 4), spec=lazy_spec()), kind(w)
    with cubed.raise_if_computes():
        products = [x @ weights, np.dot(x, weights), x.dot(weights), np.matmul(x, weights)]
        products += [np.tensordot(x, weights, 1), lazy.matmul(kind(w.T.copy()), x.T).T]
    report = torchcubed.Report()
    for product in cubed.compute(*products, callbacks=[report]):
        np.testing.assert_array_equal(product, a @ w)
    assert not report.fallbacks


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("tyx,yxab->tab", [(3, 4, 5), (4, 5, 2, 3)]),
        ("tyx,ya,xb->bta", [(3, 4, 5), (4, 2), (5, 3)]),
        ("bij,bjk->bik", [(2, 3, 4), (2, 4, 5)]),
        ("bij,bjk->ik", [(2, 3, 4), (1, 4, 5)]),
        ("ij,jk->k", [(3, 1), (4, 5)]),
        ("ij,jk->i", [(3, 4), (4, 5)]),
        ("ij,ij->", [(3, 4), (3, 4)]),
        ("ij,jj->ij", [(3, 4), (4, 4)]),
        ("i,j->ij", [(3,), (4,)]),
        ("ij,jk->ik", [(0, 4), (4, 2)]),
    ],
)
def test_einsum(subscripts, shapes, lazy_spec):
    a, weights = numbers(shapes[0]), [numbers(shape, share=0.6) for shape in shapes[1:]]
    x = lazy.from_array(a, 2, spec=lazy_spec())
    result = np.einsum(subscripts, x, *map(sparse.COO.from_numpy, weights))
    np.testing.assert_array_equal(result, np.einsum(subscripts, a, *weights), strict=True)


@pytest.mark.parametrize("dtypes", ["? ?", "u1 u1", "i8 i2", "i2 f4", "f2 ?", "f4 c16"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_dtypes_are_numpys(dtypes, share, lazy_spec):
    a, w = numbers((3, 90), dtypes.split()[0]), numbers((90, 2), dtypes.split()[1], share)
    product = lazy.from_array(a, (2, 90), spec=lazy_spec()) @ scipy.sparse.coo_array(w)
    np.testing.assert_array_equal(np.asarray(product), a @ w, strict=True)


def test_repeated_entries_add_and_nan_reaches_only_its_own(lazy_spec):
    weights = scipy.sparse.coo_array(([1.0, 5, 2], ([1, 0, 1], [1, 0, 1])), (2, 3))
    product = lazy.asarray([np.nan, 2], spec=lazy_spec()) @ weights
    np.testing.assert_array_equal(product, [np.nan, 6, 0])


def test_regridding_with_weights_that_would_fill_160_gigabytes(lazy_spec):
    old, ours = np.arange(200_000), {"spec": lazy_spec(allowed_mem="100MB")}
    halves = sparse.COO([old, old // 2], 0.5, shape=(old.size, old.size // 2))
    weights = xr.DataArray(halves, dims=("old", "new"))
    a = numbers((4, old.size))
    x = xr.DataArray(a, dims=("time", "old")).chunk(time=2, from_array_kwargs=ours)
    with cubed.raise_if_computes():
        result = xr.dot(weights, x, dim="old")
    np.testing.assert_array_equal(result.values.T, a.reshape(4, -1, 2).mean(-1))


def test_what_would_be_dense_is_refused(lazy_spec):
    x = lazy.ones((2, 2), spec=lazy_spec())
    with pytest.raises(ValueError, match="fill_value must be 0"):
        x @ sparse.COO.from_numpy(np.eye(2), fill_value=1)
    for weights in (sparse.eye(2), scipy.sparse.eye_array(2)):
        with pytest.raises(TypeError, match="only in dot"):
            x + weights


CHUNKED = {
    "cut up by Dask": lambda w, spec: da.from_array(sparse.COO(w), (4, 3)),
    "made by Dask": lambda w, spec: da.from_array(w, (4, 3)).map_blocks(sparse.COO),
    "made from ours": lambda w, spec: lazy.from_array(w, (4, 3), spec=spec).map_blocks(sparse.COO),
    "chunked by xarray": lambda w, spec: (
        xr.DataArray(sparse.COO(w)).chunk(3, from_array_kwargs={"spec": spec}).data
    ),
}


@pytest.mark.parametrize("name", CHUNKED)
def test_sparse_chunks_spread_nan_only_where_they_have_a_weight(name, lazy_spec):
    a, w = numbers((5, 6)), numbers((6, 4), share=0.4)
    a[1, np.flatnonzero(w[:, 0])[0]] = np.nan
    expected = a @ scipy.sparse.csr_array(w)
    assert 0 < np.isnan(expected).sum() < 4
    x = lazy.from_array(a, (2, 4), spec=lazy_spec())
    with cubed.raise_if_computes():
        weights = CHUNKED[name](w, x.spec)
        labelled = xr.DataArray(x, dims=("t", "old")), xr.DataArray(weights, dims=("old", "new"))
        products = np.tensordot(x, weights, 1), xr.dot(*labelled, dim="old").data
        total = x[0, :, None] + weights
    for product in products:
        assert type(product) is type(x)
        np.testing.assert_array_equal(product, expected)
    np.testing.assert_array_equal(total, a[0, :, None] + w)


def test_weights_that_dask_only_cuts_up_are_never_dense(lazy_spec):
    weights = sparse.eye(200_000)
    x = lazy.from_array(numbers((2, 200_000)), (1, -1), spec=lazy_spec())
    with torchcubed.Report() as report:
        np.testing.assert_array_equal(x @ da.from_array(weights, 100_000), numbers(x.shape))
    assert not report.fallbacks
