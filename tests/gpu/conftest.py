import pytest
import torch


@pytest.fixture(autouse=True)
def device(request):
    """A simulated one when the commands are rehearsed."""
    name = request.config.getoption("device", "cuda")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.fail(f"No CUDA GPU is visible to torch {torch.__version__}", pytrace=False)
    if name != "cuda" and request.function.__module__.endswith("test_cuda"):
        pytest.skip("only a real GPU can show this")
    return name
