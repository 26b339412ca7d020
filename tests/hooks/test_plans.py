"""Long chains of operations, what each records of its caller, and Cubed's names on our Specs."""

import gc
import sys
import weakref

import cloudpickle
import cubed
import networkx as nx
import numpy as np
import pytest
import xarray as xr
from cubed.array_api import mean as imported_by_name

from tests.support import LONG, run_python


@pytest.fixture
def x(make_spec):
    return cubed.asarray(np.arange(4.0), chunks=2, spec=make_spec(executor_name="single-threaded"))


def operation(array):
    dag = array._plan.dag
    return dag.nodes[next(dag.predecessors(array.name))]


def test_an_operation_costs_the_same_however_long_the_chain(x):
    def calls(array):
        seen = []
        gc.disable()
        sys.setprofile(lambda *event: seen.append(None))
        try:
            assert (array + 1).device
        finally:
            sys.setprofile(None)
            gc.enable()
        return len(seen)

    chain = x
    for _ in range(200):
        chain = chain + 1
    calls(x + 1)
    assert calls(chain) == calls(x + 1)


def test_a_chain_deeper_than_the_stack_is_computed_pickled_and_freed(x):
    length = 10_000 if LONG else sys.getrecursionlimit() + 100
    chain = x + 1
    first = weakref.ref(chain._plan)
    for _ in range(length - 1):
        chain = chain + 1
    assert chain.tolist() == [length + i for i in range(4)]
    assert len(cloudpickle.loads(cloudpickle.dumps(chain))._plan.dag) == 2 * (length + 1)
    del chain
    gc.collect()
    assert first() is None


def test_the_dag_is_the_one_that_cubed_builds(x, tmp_path):
    def build(a):
        b = a * a
        return b + (b - a)

    plain = cubed.asarray(np.ones(4), chunks=2, spec=cubed.Spec(str(tmp_path), allowed_mem="1GB"))
    assert nx.is_isomorphic(build(x)._plan.dag, build(plain)._plan.dag)


def test_the_users_line_is_recorded_under_xarray(x):
    da = xr.DataArray(x, dims="t")
    result, line = da.where(da > 1).fillna(0), sys._getframe().f_lineno
    node = operation(result.data)
    user = node["stack_summaries"][0]
    assert (node["func_name"], user.filename, user.lineno) == ("where", __file__, line)


def test_a_scripts_names_are_recorded_under_xarray(x):
    script = {"da": xr.DataArray(x, dims="t")}
    exec("result = da.fillna(0)", script)
    user = operation(script["result"].data)["stack_summaries"][0]
    assert user.array_names_to_variable_names[x.name] == "da"


@pytest.mark.parametrize("caller", ["cubed.core.ops", "torchcubed.lazy", "xarray.core", "script"])
def test_the_callers_module_and_variables_change_nothing(x, caller):
    names = {"__name__": caller, "cubed": cubed, "np": np, "x": x, "spec": "not a Spec"}
    with cubed.raise_if_computes():
        share, mean = eval("cubed.mean(x > 2), np.mean(x)", names)
    assert (float(share), float(mean)) == (0.25, 1.5)


def test_recording_names_keeps_no_array_alive(x):
    y = x + 1
    kept = weakref.ref(y)
    z = y * 2
    del y
    assert kept() is None
    assert z.tolist() == [2, 4, 6, 8]


def test_a_plain_spec_records_what_it_does_without_torchcubed():
    code = """
        import cubed, sys
        if sys.argv[1] == "with":
            import torchcubed
        for _, node in cubed.mean(cubed.ones(4, chunks=2) + 1)._plan.dag.nodes(data=True):
            print(node.get("func_name"), [each.name for each in node.get("stack_summaries", ())])
    """
    assert run_python(code, "with") == run_python(code, "without")


def test_cubeds_names_give_answers_that_depend_on_no_chunks_or_dtypes(x):
    def array(values, chunks):
        return cubed.from_array(np.asarray(values), chunks=chunks, spec=x.spec)

    mask = array([True, False, False, False], 2)
    assert float(cubed.mean(mask)) == float(imported_by_name(mask)) == 0.25
    assert float(cubed.nanmean(array(np.int8([0, 1, 1, 1]), 2))) == 0.75
    assert cubed.clip(array(np.int8([0, 1, 2]), 2), 0.5, 1.5).tolist() == [0.5, 1, 1.5]
    assert cubed.stack([x, array(np.arange(4.0) + 10, 1)])[1].tolist() == [10, 11, 12, 13]
    assert cubed.array_api.cumulative_sum(array(np.ones(12), 2))[-1].item() == 12
    assert cubed.core.indexing.index(x, [3, 0, 2, 1]).tolist() == [3, 0, 2, 1]
    assert cubed.array_api.linalg.qr(array(np.eye(7, 4), 3)).R.shape == (4, 4)


@pytest.mark.parametrize("length", [0, 1, 7, 12])
def test_chunks_are_normalised_as_cubed_would(length):
    from cubed.utils import normalize_chunks
    from cubed.vendor.dask.array.core import normalize_chunks as cubeds

    for cut in (1, 3, 20, -1, None, np.int64(4), (length,), (0, length), (length * 1.0,)):
        found = normalize_chunks((cut, 2), (length, 3))
        assert found == cubeds((cut, 2), (length, 3))
        assert {type(each) for each in found[0]} == {int}
    with pytest.raises(ValueError, match="add up"):
        normalize_chunks(((1, length),), (length,))
