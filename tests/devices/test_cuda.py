"""The CUDA driver, on a stand-in that delays every copy and kernel."""

import subprocess
import sys
import types

import cubed
import numpy as np
import pytest
import torch

import torchcubed
from torchcubed.devices import cuda, precision, registry
from torchcubed.devices.precision import without_tf32

DEVICE = "sim:0"
CHUNK = (1, 256, 300)  # large enough for pinned buffers and streams
DATA = np.random.default_rng(0).random((8, *CHUNK[1:]), np.float32)


def is_right(spec, **options):
    """Streams chunks up, keeps some there, and streams chunks down."""
    x = cubed.from_array(DATA, CHUNK, spec=spec)
    y = cubed.from_array(DATA[::-1].copy(), CHUNK, spec=spec)
    found = (cubed.sum(x * 2, axis=0) + y * 3).compute(**options)
    return np.allclose(np.asarray(found), (DATA * 2).sum(0) + DATA[::-1] * 3, rtol=1e-5)


@pytest.mark.parametrize("device", [DEVICE, "sim"])
@pytest.mark.parametrize("executor", ["single-threaded", "threads"])
def test_values_are_right_however_late_the_copies(install, make_spec, executor, device):
    install()
    assert is_right(make_spec(device=device, executor_name=executor))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("compute.wait_stream(uploading)", ""),
        ("uploaded.record_stream(compute)", ""),
        ("_Upload(tensor, ", "_Upload(None, "),
        (" if not each.arrived.query()]", " if False]"),
        ("downloading.wait_stream(cuda.current_stream(device))", ""),
        ("finished.synchronize()", ""),
    ],
)
def test_each_wait_is_needed(install, make_spec, old, new):
    install(old, new)
    assert not is_right(make_spec(device=DEVICE, executor_name="single-threaded"))


def is_right_in_a_stream(delayed, spec):
    """The mean is one task, in the caller's thread. The caller's tensor is not yet computed."""
    x = cubed.from_array(DATA, CHUNK, spec=spec)
    with delayed.stream(delayed.Stream(torch.device(DEVICE))):
        gain = torch.ones(CHUNK).to(DEVICE) * 3
        scaled = cubed.map_blocks(torchcubed.tensor_function(gain.mul), x, dtype=x.dtype)
        found = (scaled - cubed.mean(x, axis=0)).compute(max_workers=2)
    return np.allclose(np.asarray(found), 3 * DATA - DATA.mean(0), atol=1e-5)


def test_the_callers_stream_changes_nothing(install, make_spec):
    assert is_right_in_a_stream(install(), make_spec(device=DEVICE))


@pytest.mark.parametrize(
    "line", ["default.wait_stream(callers)", "stack.enter_context(cuda.stream(default))"]
)
def test_each_guard_against_the_callers_stream_is_needed(install, make_spec, line):
    assert not is_right_in_a_stream(install(line, "pass"), make_spec(device=DEVICE))


def test_16_bit_products_are_added_in_float32_during_tasks(install, request):
    install()
    switches, names = torch.backends.cuda.matmul, precision._SUMS_IN_16_BITS
    request.addfinalizer(lambda: setattr(switches, "allow_fp16_accumulation", False))
    switches.allow_fp16_accumulation = True
    with registry.driver("sim").task_scope(torch.device(DEVICE)):
        assert not any(getattr(switches, name) for name in names)
    assert all(getattr(switches, name) for name in names)


@pytest.mark.parametrize("size", [5, 1 << 17])
def test_the_source_may_change_as_soon_as_an_upload_returns(install, size):
    install()
    source = torch.ones(size)
    uploaded = torchcubed.asarray(source).to_device(DEVICE)
    source.zero_()
    np.testing.assert_array_equal(np.asarray(uploaded), np.ones(size))


def test_a_strided_tensor_goes_up_and_down(install):
    install()
    kind, source = registry.driver("sim"), torch.from_numpy(DATA[0])
    assert torch.equal(kind.download(kind.upload(source.T, torch.device(DEVICE)).T), source)


def test_buffers_are_reused_and_the_host_runs_only_so_far_ahead(install):
    delayed, kind = install(), registry.driver("sim")
    uploads = [kind.upload(torch.from_numpy(chunk), torch.device(DEVICE)) for chunk in DATA]
    assert len(delayed.pinned) == 2
    kind.release()
    np.testing.assert_array_equal([each.values_ for each in uploads], DATA)


def test_chunks_are_decoded_straight_into_pinned_memory(install):
    delayed, kind = install(), registry.driver("sim")
    staged = kind.staging_array(CHUNK, DATA.dtype)
    kind.upload(torch.from_numpy(staged), torch.device(DEVICE))
    assert list(delayed.pinned) == [staged.ctypes.data]


def test_operations_and_scalars_do_not_wait(install, make_spec):
    def waits(operations):
        delayed = install()
        spec = make_spec(device=DEVICE, executor_name="single-threaded")
        x = cubed.from_array(DATA[:2], CHUNK, spec=spec)
        for number in range(operations):
            x = cubed.sin(x) + number
        x.compute()
        return delayed.host_waits

    assert waits(1) == waits(12)


def test_memory_counts_torchs_cache_as_free(install):
    install()
    assert registry.driver("sim").memory(torch.device(DEVICE)) == int(0.9 * ((1 << 30) + (1 << 27)))


def test_naming_gpus_leaves_the_process_free_to_fork(monkeypatch):
    monkeypatch.setattr(cuda, "cuda", types.SimpleNamespace(device_count=lambda: 2))
    monkeypatch.setattr(cuda, "_outdated_driver", lambda: False)
    assert list(map(str, cuda.CudaDriver("cuda").devices())) == ["cuda:0", "cuda:1"]
    monkeypatch.setattr(cuda, "_outdated_driver", lambda: True)
    assert cuda.CudaDriver("cuda").devices() == ()


def test_forked_workers_are_refused(make_spec, tmp_path):
    spec = make_spec(device="cuda", executor_name="processes")
    with pytest.raises(ValueError, match="cuda devices cannot be used in forked workers"):
        (cubed.ones(4, spec=spec) + 1).compute(use_processes="fork")
    assert not (tmp_path / "work").exists()


def _read(get):
    try:
        return get()
    except RuntimeError:
        return "unreadable"


def tf32_settings():
    backends = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    return (
        [each.fp32_precision for each in (*switches, backends.mkldnn.matmul)],
        _read(torch.get_float32_matmul_precision),
        _read(lambda: backends.cudnn.allow_tf32),
    )


def check_tf32():
    backends = torch.backends
    backends.fp32_precision = "ieee"
    untouched = tf32_settings()
    backends.fp32_precision = "none"
    with without_tf32():
        assert backends.cudnn.conv.fp32_precision == "ieee" and not backends.cudnn.allow_tf32
    backends.fp32_precision = "ieee"
    assert tf32_settings() == untouched
    backends.fp32_precision = "none"
    choices = [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: torch.set_float32_matmul_precision("highest"),
        lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(backends, "fp32_precision", "tf32"),
    ]
    for choose in choices:
        choose()
        before = tf32_settings()
        with without_tf32():
            with without_tf32():
                pass
            during = tf32_settings()
        with without_tf32(), backends.cudnn.flags(enabled=False):
            pass
        assert "tf32" not in during[0][:3], during
        assert during.count("unreadable") <= before.count("unreadable"), (before, during)
        assert tf32_settings() == before


@pytest.mark.slow
def test_tf32_is_off_during_tasks_and_the_users_choice_afterwards():
    # In a process of its own, since torch's defaults cannot all be restored.
    program = "from tests.devices.test_cuda import check_tf32; check_tf32()"
    subprocess.run([sys.executable, "-c", program], check=True)
