import pytest


@pytest.fixture
def lazy_spec(make_spec):
    """Makes the Spec of a test that should hold on every device."""
    return lambda **options: make_spec(**{"executor_name": "single-threaded"} | options)
