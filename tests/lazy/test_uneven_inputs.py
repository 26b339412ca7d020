"""The seeded tests of every lazy function, run again on inputs with uneven chunks."""

# ruff: noqa: F401
import cubed
import numpy as np

from tests.lazy.algebra.test_linalg import test_functions_match_numpy
from tests.lazy.algebra.test_products import test_products_match_numpy
from tests.lazy.elements.test_every_function import test_it_is_lazy_and_equals_numpy
from tests.lazy.reductions.test_properties import test_it_equals_numpy
from tests.lazy.shapes.test_shapes_against_numpy import test_it_is_lazy_and_equals_numpys
from tests.lazy.uneven import uneven_inputs
from tests.lazy.windows.test_against_numpy import test_equals_numpy
from torchcubed.lazy.build import is_uneven


def test_the_inputs_are_uneven(lazy_spec):
    assert is_uneven(cubed.from_array(np.arange(40), chunks=5, spec=lazy_spec()))
