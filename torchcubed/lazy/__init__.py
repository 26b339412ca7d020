"""The namespace of lazy arrays: the Array API, all of `cubed`, and what NumPy and xarray call."""

# ruff: noqa: F403
from torchcubed.lazy.algebra import *
from torchcubed.lazy.elements import *
from torchcubed.lazy.groups import *
from torchcubed.lazy.reductions import *
from torchcubed.lazy.shapes import *
from torchcubed.lazy.storing import *
from torchcubed.lazy.windows import *
