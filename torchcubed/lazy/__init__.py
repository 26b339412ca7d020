"""The namespace of lazy arrays: the Array API, all of `cubed`, and what NumPy and xarray call."""

# ruff: noqa: F403
import sys as _sys
import typing as _typing

from torchcubed.compat.internals import public_names as _cubeds_names
from torchcubed.lazy import algebra, elements, groups, mapping, reductions, shapes, storing, windows
from torchcubed.lazy.algebra import *
from torchcubed.lazy.elements import *
from torchcubed.lazy.groups import *
from torchcubed.lazy.mapping import *
from torchcubed.lazy.reductions import *
from torchcubed.lazy.shapes import *
from torchcubed.lazy.storing import *
from torchcubed.lazy.windows import *

# These build on the families above.
# isort: split
from torchcubed.lazy import random as random
from torchcubed.lazy import sources
from torchcubed.lazy.dispatch.publishing import publish as _publish
from torchcubed.lazy.sources import *

_FAMILIES = (algebra, elements, groups, mapping, reductions, shapes, sources, storing, windows)
_OWN = {name for family in _FAMILIES for name in family.__all__} | {"random"}
_CUBEDS = {name: value for name, value in _cubeds_names().items() if name not in _OWN}
globals().update(_CUBEDS)
__all__ = [*_OWN, *_CUBEDS]
_publish(_sys.modules[__name__], _OWN.difference(storing.__all__))
_publish(algebra.fft, algebra.fft.__all__)
_publish(algebra.linalg, algebra.linalg.__all__)

if _typing.TYPE_CHECKING:  # for the functions that are made from tables

    def __getattr__(name):  # type: ignore[no-untyped-def]
        """Unannotated, because mypy may read it in an import cycle before its annotations."""
