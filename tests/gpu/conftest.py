import pytest
import torch


@pytest.fixture(autouse=True)
def require_gpu():
    if not torch.cuda.is_available():
        pytest.fail(f"No CUDA GPU is visible to torch {torch.__version__}", pytrace=False)


@pytest.fixture
def device():
    return "cuda"
