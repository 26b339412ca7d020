import os

import pytest

# torch-xla asks Google Cloud's metadata server about the machine unless told not to.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"


@pytest.fixture
def device():
    return "xla"
