import pytest


@pytest.fixture
def lazy_spec(make_spec, request):
    """Makes the Spec of a test that should hold on every device: see tests/devices/plugin.py."""
    defaults = {"executor_name": "single-threaded"}
    if device := request.config.getoption("device", None):
        defaults["device"] = device
    if request.config.pluginmanager.has_plugin("tests.kernels.plugin"):
        defaults["compile"] = True
    return lambda **options: make_spec(**defaults | options)
