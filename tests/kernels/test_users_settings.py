"""What a user has set for torch or Inductor changes no value of ours, and is left as it was."""

import os
import subprocess
import sys

import cubed
import numpy as np
import pytest
import torch

JOB = """
import cubed, numpy as np, torch, torchcubed
from torch._inductor import config

config.cpp.inject_log1p_bug_TESTING_ONLY = "accuracy"
config.post_grad_custom_post_pass = lambda graph: 1 / 0
torch.set_default_dtype(torch.float64)
torch.use_deterministic_algorithms(True)
before = config.get_config_copy()

a = np.random.default_rng(0).random(4096, "float32")
spec = cubed.Spec(allowed_mem="200MB", array_namespace=torchcubed, device="cpu", compile=True,
                  executor_name="single-threaded")
formula = lambda x: (x + 1e4) - 1e4 + x / 3 + (x * x - x) + np.log1p(x * 0)
with torchcubed.Report() as report:
    found = formula(cubed.from_array(a, 4096, spec=spec)).compute()
assert {chunk.mode for chunk in report.chunks} == {"compiled"}
np.testing.assert_array_equal(found, formula(a))
assert config.get_config_copy().keys() == before.keys()
assert config.cpp.enable_unsafe_math_opt_flag and config.cpp.inject_log1p_bug_TESTING_ONLY
assert config.fx_graph_cache and torch.get_default_dtype() == torch.float64

from torchcubed.devices.torch_internals.inductor import cpp_command
flags = cpp_command("kernel").split()  # which the builder runs
assert {"-O3", "-ffp-contract=off", "-fno-unsafe-math-optimizations"} <= set(flags), flags

# Without a fused multiply-add, as on this capability, roots are still correctly rounded.
b = np.random.default_rng(0).random(10_000) * 100
np.testing.assert_array_equal(torchcubed.sqrt(torchcubed.asarray(b)), np.sqrt(b))
"""


@pytest.mark.slow
def test_settings_for_the_users_own_models_do_not_reach_our_kernels(tmp_path):
    settings = {
        "TORCHCUBED_CACHE_DIR": str(tmp_path),
        "TORCHINDUCTOR_CPP_ENABLE_UNSAFE_MATH_OPT_FLAG": "1",
        "TORCHINDUCTOR_CPP_ENABLE_FLOATING_POINT_CONTRACT_FLAG": "fast",
        "TORCHINDUCTOR_DEBUG_COMPILE": "1",
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "1",
        "ATEN_CPU_CAPABILITY": "default",
        "CXXFLAGS": "-ffast-math",
    }
    subprocess.run([sys.executable, "-c", JOB], env=os.environ | settings, check=True)


@pytest.mark.parametrize("executor", ["single-threaded", "threads"])
def test_subnormal_numbers_survive_the_callers_flushing(make_spec, executor):
    tiny = np.full(64, 1e-40, "float32")
    want, spec = tiny + tiny, make_spec(executor_name=executor)
    x = cubed.from_array(tiny, 32, spec=spec)
    assert torch.set_flush_denormal(True)
    try:
        found = (x + x).compute()
        is_still_flushing = (tiny + tiny).tobytes() != want.tobytes()
    finally:
        torch.set_flush_denormal(False)
    assert found.tobytes() == want.tobytes()
    assert is_still_flushing
