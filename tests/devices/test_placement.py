"""Where chunks are computed and kept, on simulated devices."""

import ast
import re
from collections import Counter

import cubed
import numpy as np
import pytest
import torch
import zarr
from cubed.runtime.create import create_executor

import torchcubed
from tests.devices import simulated
from torchcubed.devices.names import resolve_devices
from torchcubed.runtime import placement

DATA = np.random.default_rng(0).random((64, 40, 50), np.float32)
CHUNKS = (4, 40, 50)
CHUNK_BYTES = DATA[:4].nbytes
ALL = {f"sim:{index}" for index in range(simulated.COUNT)}
aten = torch.ops.aten


@pytest.fixture(params=["single-threaded", "threads"])
def source(request, sim, make_spec, tmp_path):
    zarr.create_array(tmp_path / "in", data=DATA, chunks=CHUNKS)

    def open_array(**options):
        spec = make_spec(executor_name=request.param, **options)
        return cubed.from_zarr(tmp_path / "in", spec=spec)

    return open_array


def computed(array, expected, **options):
    """Checks the values, and the reported copies against the real ones."""
    simulated.state.copies.clear()
    with torchcubed.Report() as report:
        found = array.compute(**options)
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-4, atol=1e-4)
    assert Counter(map(tuple, report.transfers)) == Counter(simulated.state.copies)
    return report


def devices_of(report):
    return {chunk.device for chunk in report.chunks}


def moved(report, source, target):
    return sum(
        each.nbytes
        for each in report.transfers
        if each.source.startswith(source) and each.target.startswith(target)
    )


def costly(x):
    """The planner cannot see into the function, so it keeps the result rather than repeat it."""
    return cubed.map_blocks(lambda chunk: np.sin(chunk), x, dtype=x.dtype)


def z_score(xp, x):
    return (x - xp.mean(x, axis=0)) / xp.std(x, axis=0)


def test_the_simulation_refuses_mixed_operands(sim):
    for other in ("sim:1", "cpu"):
        with pytest.raises(RuntimeError, match="all tensors on one device"):
            torch.ones(2, device="sim:0") + torch.ones(2, device=other)


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("sim", ALL),
        ("sim:2", {"sim:2"}),
        (lambda: torch.device("sim", 1), {"sim:1"}),
        (["sim:0", "sim:3"], {"sim:0", "sim:3"}),
        (["cpu", "sim:1"], {"cpu", "sim:1"}),
    ],
)
def test_chunks_are_spread_evenly_over_the_devices_named(source, device, expected):
    x = source(device=device() if callable(device) else device)
    counts = Counter(chunk.device for chunk in computed(x * 2 + 1, DATA * 2 + 1).chunks)
    assert counts == dict.fromkeys(expected, 16 // len(expected))
    assert set(x.device.split(",")) == expected


def test_auto_passes_over_other_registered_devices(sim):
    assert "sim" not in {device.type for device in resolve_devices(("auto",))}


@pytest.mark.parametrize("device", ["sim:4", "cuda:99", ["sim:0", "sim:7"]])
def test_a_missing_device_is_named_before_anything_is_written(source, device, tmp_path):
    missing = device if isinstance(device, str) else device[-1]
    with pytest.raises(ValueError, match=f"'{missing}' is not available.*cpu, .*sim:3"):
        cubed.to_zarr(source(device=device) + 1, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_to_device_is_lazy_and_one_plan_mixes_devices(source, sim):
    x = source(device="sim:0")
    y = (x * 2).to_device("sim:1") + 1
    z = y.to_device("cpu") * 3
    assert (x.device, y.device, z.device) == ("sim:0", torch.device("sim:1"), "cpu")
    assert not sim.copies
    report = computed(z, (DATA * 2 + 1) * 3)
    assert devices_of(report) == {"sim:0", "sim:1", "cpu"}
    for pair in (("cpu", "sim:0"), ("sim:0", "sim:1"), ("sim:1", "cpu")):
        assert moved(report, *pair) == DATA.nbytes


def test_arrays_on_different_devices_combine(source):
    x = source(device="cpu")
    both = (x.to_device("sim:0") + 1) * cubed.exp(x.to_device("sim:1"))
    report = computed(both, (DATA + 1) * np.exp(DATA))
    assert devices_of(report) == {"sim:0", "sim:1"}
    assert moved(report, "sim", "sim") >= DATA.nbytes


@pytest.mark.parametrize("device", ["sim:0", "sim"])
def test_an_input_used_twice_goes_up_once_and_only_results_come_down(source, device):
    report = computed(z_score(cubed, source(device=device)), z_score(np, DATA), max_workers=2)
    assert moved(report, "cpu", "sim") == moved(report, "sim", "cpu") == DATA.nbytes
    assert moved(report, "sim", "sim") < DATA.nbytes / 2
    assert devices_of(report) == (ALL if device == "sim" else {device})


def test_a_task_runs_where_its_input_is(source):
    x = source(device="sim") + 1
    report = computed(cubed.flip(x, axis=0) * 2, (DATA[::-1] + 1) * 2)
    assert devices_of(report) == ALL
    assert not moved(report, "sim", "sim")


def test_a_plan_that_cannot_fit_is_refused_with_chunks_that_would(sim, make_spec, tmp_path):
    def plus_one(x):
        return cubed.map_blocks(lambda chunk: chunk + 1, x, dtype=x.dtype)

    spec = make_spec(device="sim:0", allowed_device_mem=CHUNK_BYTES * 2)
    with pytest.raises(ValueError, match=r"exceeds allowed_device_mem.*would fit") as refusal:
        plus_one(cubed.from_array(DATA, CHUNKS, spec=spec)).compute()
    assert not sim.copies and not (tmp_path / "work").exists()
    chunks = ast.literal_eval(re.search(r"chunks of (\(.*?\))", str(refusal.value))[1])
    computed(plus_one(cubed.from_array(DATA[:4], chunks, spec=spec)), DATA[:4] + 1)
    # Our own operations cut the chunks themselves.
    computed(cubed.from_array(DATA, CHUNKS, spec=spec) + 1, DATA + 1)


@pytest.mark.parametrize(("allowed_mem", "spills"), [("500MB", False), (12 * CHUNK_BYTES, True)])
def test_chunks_spill_from_device_to_host_to_zarr(source, sim, allowed_mem, spills, tmp_path):
    x = source(device="sim:0", allowed_device_mem=16 * CHUNK_BYTES, allowed_mem=allowed_mem)
    seen, meter = [], simulated.Meter()
    sim.allocated = meter.add

    class Watch(cubed.Callback):
        def on_task_end(self, event):
            seen.extend(tmp_path.glob("work/*/*spill*"))

    y = costly(x)
    with Watch():
        report = computed(y - cubed.max(y), np.sin(DATA) - np.sin(DATA).max(), max_workers=1)
    assert DATA.nbytes < moved(report, "sim", "cpu") < 2 * DATA.nbytes
    assert 0 < meter.peak <= 16 * CHUNK_BYTES
    assert bool(seen) == spills


def test_running_out_of_memory_evicts_and_retries(source, sim):
    y = costly(source(device="sim:0"))
    failures = sim.fail(aten.sub, torch.OutOfMemoryError, times=1)
    report = computed(y - cubed.max(y), np.sin(DATA) - np.sin(DATA).max(), retries=0)
    assert len(failures) == 1
    assert moved(report, "sim", "cpu") > 1.5 * DATA.nbytes


def test_a_second_failure_to_allocate_is_raised(sim, make_spec):
    spec = make_spec(device="sim:0", executor_name="single-threaded")
    failures = sim.fail(aten.exp, lambda: torch.OutOfMemoryError("full"), times=99)
    with pytest.raises(torch.OutOfMemoryError, match=r"chunk \(0, 0, 0\) of array-\d+ on sim:0"):
        cubed.exp(cubed.from_array(DATA, CHUNKS, spec=spec)).compute()
    assert len(failures) == 2


def test_a_dtype_that_the_device_lacks_runs_on_the_cpu_at_full_precision(source, sim):
    sim.missing_dtypes = (torch.float64,)
    with torchcubed.Report() as report:
        found = (cubed.astype(source(device="sim:0") * 2, np.float64) / 3).compute()
    np.testing.assert_array_equal(np.asarray(found), (DATA * 2).astype(np.float64) / 3)
    assert devices_of(report) == {"cpu"}
    assert any("lack float64" in fallback.reason for fallback in report.fallbacks)


def test_an_operation_that_the_device_lacks_runs_on_the_cpu(source, sim):
    sim.fail(aten.tanh, NotImplementedError, times=99)
    (fallback,) = computed(cubed.tanh(source(device="sim:0")), np.tanh(DATA)).fallbacks
    assert "tanh" in fallback.function and fallback.count == 16


def test_a_fallbacks_result_stays_on_the_cpu_if_the_device_lacks_its_dtype(source, sim):
    sim.missing_dtypes = (torch.complex64, torch.complex128)
    sim.fail(aten._fft_r2c, NotImplementedError, times=99)
    assert computed(np.fft.rfft(source(device="sim:0")), np.fft.rfft(DATA)).fallbacks


@pytest.mark.parametrize("debug", [False, True])
def test_an_error_says_where_it_arose(source, sim, debug):
    x = source(device="sim:1", debug=debug)
    y = cubed.tanh(x + 1)  # the line at fault
    sim.fail(aten.tanh, lambda: RuntimeError("kernel failed"), times=999)
    with pytest.raises(RuntimeError, match="kernel failed") as failure:
        (y * 2).compute()
    message = str(failure.value)
    assert re.search(r"chunk \(\d+, 0, 0\) of array-\d+ on sim:1", message)
    assert ("debug=True" in message) != debug
    if debug:
        with open(__file__) as lines:
            number = next(n for n, line in enumerate(lines, 1) if "# the line at fault" in line)
        assert re.search(rf"in tanh, built at .*test_placement.py, line {number}\b", message)


def test_debug_synchronises_after_each_operation(source, sim, monkeypatch):
    waits = []
    monkeypatch.setattr(torch.sim, "synchronize", lambda: waits.append(1), raising=False)
    for debug, expected in ((False, 0), (True, 3 * 16)):
        computed(cubed.exp(source(device="sim:0", debug=debug) + 1) * 2, np.exp(DATA + 1) * 2)
        assert len(waits) == expected


class NeedsDevices:
    """A chunk function that registers the devices in whichever process unpickles it."""

    def __reduce__(self):
        return _registered, ()

    def __call__(self, chunk):
        return chunk * 2


def _registered():
    simulated.register()
    return NeedsDevices()


@pytest.mark.slow
def test_worker_processes_share_out_the_devices(sim, make_spec, tmp_path):
    executor = create_executor("processes", {"max_workers": 2})
    spec = make_spec(device="sim", executor=executor)
    target = zarr.create_array(tmp_path / "out", shape=DATA.shape, chunks=CHUNKS, dtype="float32")
    y = cubed.map_blocks(NeedsDevices(), cubed.from_array(DATA, CHUNKS, spec=spec), dtype="float32")
    with torchcubed.Report() as report:
        cubed.store(y, target)
    np.testing.assert_array_equal(target[:], DATA * 2)
    assert devices_of(report) <= ALL
    assert moved(report, "cpu", "sim") == moved(report, "sim", "cpu") == DATA.nbytes


@pytest.mark.parametrize("processes", [1, 2, 3, 4, 8])
def test_every_device_has_a_process(monkeypatch, processes):
    shares = []
    for number in range(5, 5 + processes):
        worker = type("Worker", (), {"name": f"SpawnProcess-{number}"})
        monkeypatch.setattr(placement.multiprocessing, "current_process", worker)
        shares += placement.share_of_process(tuple("abcd"), processes)
    assert Counter(shares) == dict.fromkeys("abcd", max(1, processes // 4))
