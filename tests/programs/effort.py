"""How hard the random tests try: a quick, fixed run, or a long one with TORCHCUBED_LONG_TESTS=1."""

import os
import random

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st

LONG = os.environ.get("TORCHCUBED_LONG_TESTS") == "1"
SEED = int(os.environ.get("TORCHCUBED_TEST_SEED", "0"))


def grown_by(grow):
    """What `grow` makes with a random generator."""
    return st.integers(0, 2**32).map(random.Random).map(grow)


def examples(quick, long):
    limits = settings(
        max_examples=long if LONG else quick,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # a smaller seed is not a smaller program
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(SEED)(limits(test))
