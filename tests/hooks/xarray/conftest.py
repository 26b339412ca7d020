from tests.lazy.conftest import lazy_spec  # noqa: F401
