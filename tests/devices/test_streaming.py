"""The checks that `make test-gpu` runs on any accelerator, through the CUDA driver's stand-in."""

import pytest

from tests.devices.accelerator import *  # noqa: F403


@pytest.fixture
def device(install):
    install()
    return "sim"
