"""What travels with each task, and what a worker keeps between tasks."""

import uuid

import cubed
import numpy as np
import pytest
import zarr
from cubed.storage.stores import zarr_python_v3

from tests.models.networks import directly, mapped, network
from tests.models.test_weights import PicklingExecutor
from tests.support import random, stored
from torchcubed.models import shipping
from torchcubed.runtime.task import exchange


def many_chunks(size, spec, path):
    source = zarr.create_array(path, shape=(size, 4), chunks=(1, 4), dtype="f8", fill_value=4)
    source[size - 1] = 9
    x = cubed.from_zarr(path, spec=spec)
    return cubed.sqrt(x)[[0, size // 2, size - 1], :], np.array([[2] * 4, [2] * 4, [3] * 4])


def long_index(size, spec, path):
    index = np.random.default_rng(0).integers(0, size, size)
    x = cubed.from_zarr(stored(path, values := random(size), (size // 2,)), spec=spec)
    return x[index], values[index]


def input_in_memory(size, spec, path):
    return cubed.from_array(values := random(size), chunks=size // 4, spec=spec) + 1, values + 1


def closure(size, spec, path):
    table, x = random(size), cubed.zeros(4, dtype="f4", chunks=1, spec=spec)
    return cubed.map_blocks(lambda a: a + table.max(), x, dtype="f4"), np.full(4, table.max())


@pytest.mark.parametrize("build", [many_chunks, long_index, input_in_memory, closure])
def test_what_a_task_carries_is_bounded(make_spec, tmp_path, build):
    result, expected = build(60_000, make_spec(), tmp_path / "in")
    np.testing.assert_array_equal(result.compute(executor=(sender := PicklingExecutor())), expected)
    assert max(sender.sizes) < 20_000
    assert not list(tmp_path.rglob("step-*"))


class Counted:
    """A chunk function that leaves a file whenever it is unpickled."""

    def __init__(self, folder, ballast):
        self.folder, self.ballast = folder, ballast

    def __call__(self, chunk):
        return chunk + 1

    def __setstate__(self, state):
        vars(self).update(state)
        (self.folder / f"arrival-{uuid.uuid4()}").touch()


@pytest.mark.parametrize("ballast", [0, 200_000])
def test_a_worker_keeps_the_step_and_its_stores(make_spec, tmp_path, mocker, ballast):
    x = cubed.from_zarr(stored(tmp_path / "in", values := random(8), (1,)), spec=make_spec())
    y = cubed.map_blocks(Counted(tmp_path, bytes(ballast)), x, dtype="f4")
    opened = mocker.spy(exchange, "Storage")
    for computations in 1, 2:
        np.testing.assert_array_equal(y.compute(executor=PicklingExecutor()), values + 1)
        assert len(list(tmp_path.glob("arrival-*"))) == computations
        assert opened.call_count == 2 * computations


def test_a_worker_keeps_few_steps(make_spec, monkeypatch):
    monkeypatch.setattr(shipping, "_MOST_BYTES_OF_STEPS", 100_000)
    dispatch = shipping.Dispatch(make_spec())
    small, large, larger = (dispatch.send([bytes(n)], is_kept=True) for n in (9, 60_000, 70_000))
    first = [shipping.receive(each)[1] for each in (large, small)]
    assert shipping.receive(large)[1] is first[0] and shipping.receive(small)[1] is first[1]
    shipping.receive(larger)
    assert shipping.receive(small)[1] is first[1]
    assert shipping.receive(large)[1] == first[0] and shipping.receive(large)[1] is not first[0]


def test_a_worker_that_cannot_see_the_work_directory(make_spec, tmp_path):
    sender = PicklingExecutor(lambda: [p.unlink() for p in tmp_path.rglob("step-*/zarr.json")])
    with pytest.raises(OSError, match="work_dir that the client and all the workers can see"):
        input_in_memory(60_000, make_spec(), None)[0].compute(executor=sender)


def test_a_work_directory_that_only_cubed_can_reach(make_spec, tmp_path, monkeypatch):
    """As with obstore and no s3fs, where zarr by itself knows no such URL."""
    plain = zarr_python_v3.open_zarr_v3_array

    def reach(store, *args, **options):
        return plain(store.replace("elsewhere://", f"{tmp_path}/"), *args, **options)

    monkeypatch.setattr(zarr_python_v3, "open_zarr_v3_array", reach)
    spec = make_spec(intermediate_store="elsewhere://bucket")
    result = mapped(model := network(hidden=1000), spec).compute(executor=PicklingExecutor())
    np.testing.assert_allclose(result, directly(model), atol=1e-5)
    assert (tmp_path / "bucket").exists() and not list(tmp_path.rglob("model-*"))
