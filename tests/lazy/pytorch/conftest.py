import cubed
import pytest

from tests.support import stored


@pytest.fixture
def on_disk(tmp_path, lazy_spec):
    def make(values, chunks, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.zarr"
        return cubed.from_zarr(stored(path, values, chunks), spec=lazy_spec(**options))

    return make
