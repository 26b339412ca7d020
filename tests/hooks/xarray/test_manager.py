"""Which chunk manager xarray gets, and the parts of it that the census does not reach."""

import cubed
import dask.array
import numpy as np
import pytest
import xarray as xr
from xarray.namedarray.parallelcompat import guess_chunkmanager

from tests.hooks.xarray.census import CHUNKS, Computations, dataset

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def ds(lazy_spec):
    return dataset().chunk(CHUNKS, from_array_kwargs={"spec": lazy_spec()})


def test_dask_and_plain_cubed_are_left_alone(ds):
    on_dask = dataset().chunk(CHUNKS)
    on_cubed = dataset().chunk(CHUNKS, chunked_array_type="cubed")
    assert isinstance(on_dask.chunk(time=3).a.quantile(0.5, "x").data, dask.array.Array)
    assert type(xr.zeros_like(on_cubed).a.data) is cubed.Array
    with pytest.raises(NotImplementedError):
        on_cubed.persist()
    mixed = xr.concat([ds, on_cubed], "time").where(lambda d: d.b > 0)
    xr.testing.assert_equal(
        mixed.compute(), xr.concat([dataset()] * 2, "time").where(lambda d: d.b > 0)
    )


def test_showing_an_object_computes_nothing(ds):
    ds = ds.assign_coords(c=ds.b[0].drop_vars("time"))
    with Computations() as showing:
        for each in (ds, ds.a, ds.a.mean(), ds.a.variable):
            assert "float32" in repr(each) and "float32" in each._repr_html_()
        assert ds.identical(ds.copy(deep=True))
        assert (ds.nbytes, ds.a.chunksizes["time"]) == (dataset().nbytes + 80, (9, 9, 5))
    assert not showing.count


def test_chunks_of_unequal_lengths_are_kept(ds):
    uneven = ds.chunk(time=(4, 12, 7))
    assert uneven.chunks["time"] == uneven.chunk(x=-1).chunks["time"] == (4, 12, 7)
    assert uneven.chunk(time=12).chunks["time"] == (12, 11)


def test_a_shuffle_keeps_each_group_in_one_chunk(ds):
    for labels, chunks in ([np.arange(23) % 4, (6, 6, 6, 5)], [np.arange(23) // 10, (10, 10, 3)]):
        shuffled = ds.a.assign_coords(g=("time", labels)).groupby("g").shuffle_to_chunks()
        assert shuffled.chunksizes["time"] == chunks


def test_the_managers_reduction_scan_and_blockwise(ds):
    manager, x, values = guess_chunkmanager("cubed"), ds.n.data, dataset().n.values
    results = manager.compute(
        manager.reduction(x, np.sum, aggregate_func=np.sum, axis=(0, 1), dtype=int, keepdims=True),
        manager.scan(np.cumsum, np.add, 0, x, axis=0, dtype=int),
        manager.blockwise(np.negative, "ijk", x, "ijk", dtype=x.dtype),
        manager.map_blocks(np.subtract, 10, x, dtype=x.dtype),
        3,
    )
    expected = (values.sum((0, 1), keepdims=True), values.cumsum(0), -values, 10 - values, 3)
    for result, wanted in zip(results, expected, strict=True):
        assert type(result) is type(wanted)
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_missing_lazy_weights_are_refused(ds):
    mean = ds.b.weighted(ds.a).mean()
    with pytest.raises(ValueError, match="cannot contain missing values"):
        mean.compute()


def test_correlation_is_accurate_far_from_zero_and_undefined_for_a_constant(ds):
    def correlations(d):
        far = (d.a + np.float32(1e5)).where(d.x > 0, np.float32(0.1))
        return far, d.b

    expected = xr.corr(*(x.astype(float) for x in correlations(dataset())), "time")
    actual = xr.corr(*correlations(ds), "time").compute()
    xr.testing.assert_allclose(actual[:, 1:], expected[:, 1:], atol=1e-6)
    assert actual[:, 0].isnull().all()


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda a: a[:1], "where the template has"),
        (lambda a: a.assign_coords(x=a.x + 1), "changed the template's index 'x'"),
        (lambda a: a.values, "not xarray's object"),
    ],
)
def test_map_blocks_refuses_a_result_unlike_its_template(ds, function, problem):
    with pytest.raises(ValueError, match=problem):
        ds.a.map_blocks(function, template=ds.a).compute()


def test_map_blocks_calls_its_function_once_for_each_chunk(ds):
    sizes = []
    ds.map_blocks(lambda d: sizes.append(d.a.size) or d, template=ds).compute()
    assert sorted(sizes) == [25, 45, 45, 75, 135, 135]
