import cubed
import numpy as np
import pytest


@pytest.fixture
def lazy(lazy_spec):
    spec = lazy_spec()
    return lambda values, chunks=2: cubed.from_array(np.asarray(values), chunks=chunks, spec=spec)
