from collections import Counter

import cubed
import cubed.array_api as xp
import numpy as np
import pytest
import zarr
from cubed.core.optimization import simple_optimize_dag

from tests.support import random, stored
from torchcubed.chunks.stored import StoredArray
from torchcubed.kernels import evaluate
from torchcubed.plan import fusion
from torchcubed.runtime import schedule
from torchcubed.runtime.schedule import schedule_of

U, V = random((40, 6, 6), seed=1), random((40, 6, 6), seed=2)


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(schedule, "core_count", lambda: 2)


@pytest.fixture
def open_both(tmp_path, make_spec):
    paths = [stored(tmp_path / n, a, (2, 6, 6), compressors=None) for n, a in (("u", U), ("v", V))]

    def open_with(**options):
        spec = make_spec(**options)
        return [cubed.from_zarr(path, spec=spec) for path in paths]

    return open_with


@pytest.fixture
def traffic(monkeypatch):
    """Counts the bytes of Zarr that are read and written."""
    counts = Counter()
    read, write = StoredArray.read, StoredArray.write

    def counted_read(self, *args):
        data = read(self, *args)
        counts["read"] += data.nbytes
        return data

    def counted_write(self, region, data):
        counts["written"] += data.nbytes
        write(self, region, data)

    monkeypatch.setattr(StoredArray, "read", counted_read)
    monkeypatch.setattr(StoredArray, "write", counted_write)
    return counts


def steps_of(*arrays, **options):
    return list(schedule_of(cubed.plan(*arrays, **options)).steps.values())


def labels_of(*arrays):
    return Counter(op.label for step in steps_of(*arrays) for op in step.ops)


def test_pure_work_is_kept_for_a_halo_rather_than_stored(open_both):
    u, v = open_both()
    y = np.gradient(u * 2 + v, axis=0)
    assert len(steps_of(y)) == 1
    np.testing.assert_allclose(y.compute(), np.gradient(U * 2 + V, axis=0), atol=1e-6)
    users = cubed.map_blocks(lambda chunk: np.cos(chunk), u, dtype=u.dtype)
    assert len(steps_of(np.gradient(users + 1, axis=0))) == 2  # a run's halo would call it again


def test_only_the_halo_of_a_run_is_computed_twice(open_both, monkeypatch):
    rows, run_call = [], evaluate.run_call

    def counting(call):
        if "multiply" in call.program.text():
            rows.append(len(call.inputs[0]))
        return run_call(call)

    monkeypatch.setattr(evaluate, "run_call", counting)
    u, _ = open_both()
    y = np.diff(u * 2, axis=0)
    np.testing.assert_allclose(y.compute(), np.diff(U * 2, axis=0))
    assert len(rows) == 20 + steps_of(y)[0].num_tasks - 1 <= 30


def test_scalars_and_reused_arrays_do_not_stop_fusion(open_both):
    u, v = open_both()
    shared = xp.sin(u * 2 + v * 3 - 1)
    y = shared * shared + shared / 4 + u * 5 + v * 6
    assert len(steps_of(y)) == 1
    shared = np.sin(U * 2 + V * 3 - 1)
    np.testing.assert_allclose(
        y.compute(), shared**2 + shared / 4 + U * 5 + V * 6, rtol=1e-5, atol=1e-6
    )


def test_outputs_share_one_pass_over_their_inputs(open_both, traffic, tmp_path):
    u, v = open_both(executor_name="single-threaded")
    means = [xp.mean(a * b, axis=0) for a, b in ((u, u), (v, v), (u, v))]
    cubed.store(means, [tmp_path / name for name in "abc"])
    assert traffic == {"read": U.nbytes + V.nbytes, "written": 3 * U[0].nbytes}
    assert steps_of(*(xp.mean(a, axis=0) for a in open_both()))[0].num_tasks >= 4
    np.testing.assert_allclose(
        cubed.from_zarr(tmp_path / "c").compute(), (U * V).mean(0), rtol=1e-5
    )


@pytest.mark.parametrize(
    "key", [np.s_[1:], np.s_[5, 1:-1], np.s_[3::7, ::2, 4], np.s_[-3, 2, 1], np.s_[[1, 9], 2:]]
)
def test_a_selection_reads_little_more_than_it_selects(open_both, traffic, tmp_path, key):
    cubed.to_zarr(open_both(executor_name="single-threaded")[0][key], tmp_path / "out")
    assert traffic["read"] <= (U[key].nbytes if isinstance(key, slice) else U.nbytes / 4)
    np.testing.assert_array_equal(cubed.from_zarr(tmp_path / "out").compute(), U[key])


def test_a_large_block_is_written_by_several_threads(make_spec, tmp_path, monkeypatch):
    monkeypatch.setattr("torchcubed.runtime.computation.core_count", lambda: 3)
    data = random((1500, 1501))
    x = cubed.from_array(data, chunks=(100, 1501), spec=make_spec(executor_name="single-threaded"))
    np.testing.assert_array_equal(x.rechunk((1500, 100)).compute(), data)


def test_a_result_that_is_also_an_input_is_not_read_back(open_both):
    u, _ = open_both()
    y = xp.exp(u)
    (step,) = steps_of(y, y + 1)
    assert len(step.outputs) == 2


def test_equal_subexpressions_are_computed_once(open_both):
    u, _ = open_both()
    y = (xp.exp(u * 2) - xp.mean(u[1:], axis=0)) * (xp.exp(u * 2) + xp.mean(u[1:], axis=0))
    once = xp.exp(u * 2) - xp.mean(u[1:], axis=0)
    assert labels_of(y) == labels_of(once) + Counter(["add", "multiply"])
    np.testing.assert_allclose(y.compute(), np.exp(U * 2) ** 2 - U[1:].mean(0) ** 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda m, u: u * 2, lambda m, u: u * 3),
        (lambda m, u: u * 0.0, lambda m, u: u * -0.0),
        (lambda m, u: u[:20], lambda m, u: u[20:]),
        (
            lambda m, u: m.take(u[:4], m.asarray([0, 2]), axis=0),
            lambda m, u: m.take(u[:4], m.asarray([1, 2]), axis=0),
        ),
        (lambda m, u: m.sum(u, axis=1), lambda m, u: m.sum(u, axis=2)),
        (lambda m, u: m.max(u, axis=0), lambda m, u: m.min(u, axis=0)),
        (lambda m, u: m.var(u, axis=0), lambda m, u: m.var(u, axis=0, correction=1)),
        (lambda m, u: m.roll(u, 1, axis=0), lambda m, u: m.roll(u, 2, axis=0)),
        (lambda m, u: u - u * u, lambda m, u: u * u - u),
    ],
)
def test_subexpressions_that_only_look_alike_stay_apart(open_both, first, second):
    u, _ = open_both()
    result = np.asarray(xp.stack([first(xp, u), second(xp, u)]).compute())
    expected = np.stack([first(np, U), second(np, U)])
    np.testing.assert_allclose(result, expected, rtol=1e-5)
    np.testing.assert_array_equal(np.signbit(result), np.signbit(expected))


def test_random_arrays_and_users_functions_are_never_merged(make_spec):
    spec, calls = make_spec(), []

    def noisy(chunk):
        calls.append(None)
        return chunk

    x = xp.ones(4, spec=spec)
    (cubed.map_blocks(noisy, x, dtype="f8") + cubed.map_blocks(noisy, x, dtype="f8")).compute()
    assert len(calls) == 2
    first, second = (cubed.random.random(4, chunks=4, spec=spec) for _ in range(2))
    assert np.all(np.asarray((first - second).compute()))


def test_a_users_function_runs_once_for_each_chunk_however_it_is_used(open_both):
    calls = []

    def counted(chunk, block_id=None):
        calls.append(block_id)
        return chunk

    y = cubed.map_blocks(counted, open_both()[0], dtype="f4")
    result = ((y - xp.mean(y, axis=0)) / xp.std(y, axis=0))[1:] + y[:-1]
    np.testing.assert_allclose(
        result.compute(), ((U - U.mean(0)) / U.std(0))[1:] + U[:-1], atol=1e-5
    )
    assert sorted(calls) == [(index, 0, 0) for index in range(20)]


def test_a_costly_function_keeps_enough_tasks_for_the_cores(make_spec):
    x = cubed.map_blocks(lambda c: c, xp.ones(8, chunks=2, spec=make_spec()), dtype="f8")
    assert [step.num_tasks for step in steps_of(xp.sum(x))] == [4, 1]


@pytest.mark.parametrize(
    ("cores", "shape", "options", "tasks"),
    [
        (2, (20, 1), {}, [4, 1]),
        (16, (20, 1), {}, [20, 2, 1]),
        (2, (300, 1), {}, [20, 2, 1]),
        (2, (9, 6), {}, [6]),
        (2, (20, 1), {"split_every": 5}, [4, 1]),
        (16, (20, 1), {"split_every": 5}, [4, 1]),
    ],
)
def test_a_reductions_tasks_suit_the_cores(make_spec, monkeypatch, cores, shape, options, tasks):
    monkeypatch.setattr(schedule, "core_count", lambda: cores)
    data = (random((2 * shape[0] - 1, shape[1])) * 5).round()  # with ties, so that order matters
    x = cubed.from_array(data, chunks=(2, 1), spec=make_spec())
    for name in ("sum", "var", "argmax"):
        y = getattr(xp, name)(x, axis=0, **options)
        assert [step.num_tasks for step in steps_of(y)][-len(tasks) :] == tasks
        np.testing.assert_allclose(y.compute(), getattr(np, name)(data, axis=0), rtol=1e-5)


def test_fusion_stops_at_the_memory_bound(make_spec):
    def build(allowed):
        spec = make_spec(allowed_mem=allowed)
        inputs = [
            cubed.from_array(np.full(2000, float(i)), chunks=1000, spec=spec) for i in range(12)
        ]
        return sum(inputs[1:], inputs[0])

    assert len(steps_of(build("1MB"))) == 1
    tight = build(80_000)
    assert len(steps_of(tight)) > 1 and tight.plan().max_projected_mem <= 80_000
    np.testing.assert_array_equal(tight.compute(), np.full(2000, 66.0))
    tighter = build(20_000)  # only in smaller chunks
    assert tighter.plan().max_projected_mem <= 20_000
    np.testing.assert_array_equal(tighter.compute(), np.full(2000, 66.0))
    whole = cubed.from_array(np.ones(2000), chunks=1000, spec=tighter.spec)
    with pytest.raises(ValueError, match="exceeds allowed_mem"):
        cubed.map_blocks(np.sort, whole, dtype="f8").compute()


def test_intermediates_stay_in_memory_while_they_fit_and_spill_beyond(make_spec, traffic, tmp_path):
    data = random((4000, 100))

    def written(allowed):
        spec = make_spec(allowed_mem=allowed, executor_name="single-threaded")
        y = cubed.map_blocks(
            lambda x: np.sort(x), cubed.from_array(data, chunks=(100, 100), spec=spec), dtype="f4"
        )
        traffic.clear()
        cubed.to_zarr(y - xp.max(y, axis=0), tmp_path / allowed)
        spilled = traffic["written"] - data.nbytes
        result = zarr.open_array(tmp_path / allowed)[...]
        np.testing.assert_array_equal(result, np.sort(data) - np.sort(data).max(0))
        return spilled

    assert written("100MB") == 0
    assert 0 < written("1MB") < data.nbytes
    assert not list((tmp_path / "work").rglob("*spill*"))


def test_the_callers_choice_of_optimisation_is_honoured(open_both):
    u, _ = open_both()
    y = xp.negative(xp.exp(u)) + u
    assert len(steps_of(y, optimize_graph=False)) == 3
    assert len(steps_of(y, optimize_function=simple_optimize_dag)) == 2
    compiled = []
    result = y.compute(compile_function=lambda function: compiled.append(function) or function)
    assert len(compiled) == 1
    np.testing.assert_allclose(result, U - np.exp(U), atol=1e-6)


def test_a_very_long_chain_is_cut_into_steps(make_spec):
    y = xp.zeros(4, dtype=xp.int64, chunks=2, spec=make_spec())
    for _ in range(400):
        y = xp.negative(y) if _ % 2 else y + 1
    assert max(len(step.ops) for step in steps_of(y)) <= fusion.MAX_OPS
    assert np.asarray(y.compute()).tolist() == [0] * 4


def test_the_rough_bound_is_never_below_the_exact_one(make_spec, monkeypatch):
    too_large, margins = fusion.Fusion._too_large, []

    def comparing(self, draft):
        margins.append(fusion.rough_bytes(draft) - fusion.task_bytes(draft, self.order))
        return too_large(self, draft)

    monkeypatch.setattr(fusion.Fusion, "_too_large", comparing)
    x = cubed.from_array(np.ones((40, 60)), chunks=(10, 20), spec=make_spec())
    for y in (np.std(x - x.mean(0)), np.cumsum(x[1:] * x[:-1], 0), np.concatenate([x, -x]) @ x.T):
        steps_of(y)
    assert len(margins) > 10 and min(margins) >= 0


def test_a_loop_of_many_steps_in_a_chunk_function(make_spec, monkeypatch):
    # Or it would not be recorded to its end.
    monkeypatch.setattr("torchcubed.array_api.small_calls._MOST_SMALL_CALLS", float("inf"))

    def count(chunk):
        for _ in range(100_000):
            chunk = chunk + 1
        return chunk

    y = cubed.map_blocks(count, xp.zeros(3, spec=make_spec()), dtype="f8")
    assert np.asarray(y.compute()).tolist() == [100_000] * 3
