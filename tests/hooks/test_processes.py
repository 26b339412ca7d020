"""Lazy arrays in other processes."""

import copy
import pickle
import threading

import cubed
import numpy as np
import pytest
import torch

import torchcubed
from tests.support import LONG, random, run_python, stored

DATA = random((8, 6))


def test_a_pickled_array_combines_with_its_original(make_spec):
    x = cubed.from_array(DATA, chunks=(3, 6), spec=make_spec())
    y = cubed.map_blocks(lambda c: c * 2, x[1:], dtype="f4") - cubed.mean(x, axis=0)
    y = cubed.map_blocks(torchcubed.tensor_function(torch.nn.ReLU()), y, dtype="f4")
    twin = pickle.loads(pickle.dumps(y))
    assert type(twin) is type(y) and twin.spec == y.spec
    expected = (DATA[1:] * 2 - DATA.mean(0)).clip(0) * 2
    np.testing.assert_allclose((twin + y).compute(), expected, atol=1e-6)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copying_does_not_pickle(make_spec, duplicate):
    lock = threading.Lock()
    y = cubed.map_blocks(lambda c: lock and c + 1, cubed.arange(3, spec=make_spec()), dtype="i8")
    np.testing.assert_array_equal(duplicate(y).compute(), [1, 2, 3])


def test_arrays_from_another_process_keep_apart_from_those_made_here(tmp_path):
    """Both processes number their arrays from one, and the first has exited."""
    start = """
        import pickle, sys, cubed, numpy as np, torchcubed, zarr
        spec = cubed.Spec("work", allowed_mem="200MB", array_namespace=torchcubed, compile=False)
        def build(x):
            return cubed.concat([x[::2], cubed.sum(x * 2, axis=0, keepdims=True)]).rechunk((2, 3))
    """
    sender = """
        x = cubed.from_zarr("in", path="array-001", spec=spec)
        open("sent", "wb").write(pickle.dumps(build(x)))
    """
    receiver = """
        ours = build(cubed.from_array(np.ones((8, 6), "f4"), chunks=(4, 6), spec=spec))
        theirs = pickle.load(open("sent", "rb"))
        both = pickle.loads(pickle.dumps(theirs - ours))
        np.save("found", np.stack(cubed.compute(theirs, both)))
    """
    stored(tmp_path / "in", DATA, (4, 6), name="array-001")
    run_python(start + sender, cwd=tmp_path)
    run_python(start + receiver, cwd=tmp_path)
    expected = [np.vstack([a[::2], (a * 2).sum(0)]) for a in (DATA, DATA - 1)]
    np.testing.assert_allclose(np.load(tmp_path / "found.npy"), expected, atol=1e-5)
    assert not list(tmp_path.glob("work/*"))


def test_forked_children(tmp_path):
    script = """
        import multiprocessing, os, signal, sys, cubed, numpy as np, torch, torchcubed
        torchcubed.runtime.small_results._SHARE_OF_MEMORY = 0  # so that results are stored
        torch.set_num_threads(2)
        data = np.arange(4 * 200_000.0).reshape(4, -1)
        context = multiprocessing.get_context("fork")
        together = context.Barrier(2, timeout=60)

        class Together(cubed.Callback):  # both have written before either reads its result
            def on_compute_end(self, event):
                together.wait()

        def child(x, row):
            signal.alarm(100)
            found = (x[row] + 1).compute(callbacks=[Together()])
            np.testing.assert_array_equal(found * 2, (data[row] + 1) * 2)
            if row:
                os._exit(0)  # as a killed worker does, without cleaning up

        options = dict(allowed_mem="200MB", array_namespace=torchcubed, compile=False)
        for place in ({"intermediate_store": "shared"}, {"work_dir": "work"}):
            x = cubed.from_array(data, chunks=(1, -1), spec=cubed.Spec(**place, **options))
            torch.exp(torch.ones(10**6))  # starts OpenMP's threads
            (x[0] + 1).compute()
            children = [context.Process(target=child, args=(x, row)) for row in range(2)]
            [each.start() for each in children], [each.join() for each in children]
            assert [each.exitcode for each in children] == [0, 0]

        before = os.listdir("work")
        assert any(name.endswith(f"-{os.getpid()}") for name in before), before
        if not (pid := os.fork()):
            sys.exit()
        os.waitpid(pid, 0)
        assert os.listdir("work") == before
    """
    run_python(script, cwd=tmp_path)
    assert not list((tmp_path / "work").iterdir())


def test_forked_children_that_compute_the_same_array(tmp_path):
    script = """
        import multiprocessing, os, cubed, torchcubed
        torchcubed.runtime.small_results._SHARE_OF_MEMORY = 0  # so that results are stored
        context = multiprocessing.get_context("fork")
        together = context.Barrier(2, timeout=60)

        class Together(cubed.Callback):  # both have written before either reads its result
            def on_compute_end(self, event):
                together.wait()

        def child():
            assert y.compute(callbacks=[Together()]).tolist() == [os.getpid()] * 4

        spec = cubed.Spec("work", array_namespace=torchcubed, compile=False)
        zeros = cubed.zeros(4, dtype="i8", chunks=2, spec=spec)
        y = cubed.map_blocks(lambda chunk: chunk + os.getpid(), zeros, dtype="i8")
        children = [context.Process(target=child) for _ in range(2)]
        [each.start() for each in children], [each.join() for each in children]
        assert [each.exitcode for each in children] == [0, 0]
    """
    run_python(script, cwd=tmp_path)
    assert not list((tmp_path / "work").iterdir())


def test_a_long_chain_pickles_in_proportion(make_spec):
    y, sizes = cubed.arange(4, chunks=2, spec=make_spec()), []
    rounds = 250 if LONG else 40
    for _ in range(2):
        for _ in range(rounds):
            y = (cubed.negative(cubed.negative(y)) + 1)[::-1]
        sizes.append(len(sent := pickle.dumps(y)))
    assert sizes[1] < 2.2 * sizes[0]
    np.testing.assert_array_equal(pickle.loads(sent).compute(), np.arange(4) + 2 * rounds)


@pytest.mark.slow
def test_clients_of_a_cluster_have_their_own_keys_and_a_store_keeps_its_names(tmp_path):
    code = """
        import cubed, distributed, torchcubed
        for place in {}, {"intermediate_store": "kept"}:
            spec = cubed.Spec(array_namespace=torchcubed, **place)
            print(cubed.ones(3, spec=spec).__dask_keys__()[0][0])
    """
    first, second = (run_python(code, cwd=tmp_path).split() for _ in range(2))
    assert first[0] != second[0] and first[1] == second[1]
