import os

import pytest
import torch

# No test may look for a cloud's metadata service or report usage, not even at exit.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", RAY_USAGE_STATS_ENABLED="0")

# These need an environment or a machine of their own: each has its target in the Makefile.
collect_ignore = ["gpu", "libraries", "xla"]


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Tests neither find the developer's kernels nor leave theirs behind."""
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHCUBED_CACHE_DIR", str(shared_by_workers / "kernels"))
        # Or a graph that many tests share would be compiled at a moment that none of them chose.
        patch.setattr("torchcubed.kernels.tiers._SECONDS_OF_REPEATED_WORK", float("inf"))
        yield


@pytest.fixture(autouse=True)
def seeded_weights():
    torch.default_generator.manual_seed(0)


@pytest.fixture
def make_spec(tmp_path):
    import cubed

    import torchcubed

    def make(**options):
        defaults = {"allowed_mem": "500MB", "array_namespace": torchcubed, "compile": False}
        return cubed.Spec(str(tmp_path / "work"), **defaults | options)

    return make
