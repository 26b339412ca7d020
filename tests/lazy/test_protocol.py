import cubed
import numpy as np

from torchcubed.lazy.protocol import Lazy


def test_a_lazy_array_has_all_that_its_type_promises(lazy_spec):
    """mypy cannot check this, as Cubed's class has no types."""
    x = cubed.from_array(np.ones((4, 4)), 2, spec=lazy_spec())
    declared = {
        name
        for name, member in vars(Lazy).items()
        if isinstance(member, property) or getattr(member, "__module__", "") == Lazy.__module__
    }
    assert {"shape", "astype", "__rpow__"} <= declared
    assert [name for name in declared if not hasattr(x, name)] == []
