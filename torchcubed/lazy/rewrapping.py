"""Giving other chunks to an array whose source is not cut into any, which needs no copy."""

import copy

import numpy as np
from cubed.array_api import Array
from cubed.core.array import gensym
from cubed.core.ops import from_array
from cubed.core.plan import Plan
from cubed.storage.virtual import VirtualArray

from torchcubed.compat.functions import cubed_name, loaded_array
from torchcubed.lazy.build import Lazy, Shape
from torchcubed.lazy.copies import CopyOnDisk


def rewrapped(x: Lazy, chunks: Shape, any_source: bool) -> Lazy | None:
    """The source of `x` in other chunks, if it is constant, in memory, or may be `any_source`."""
    spec = x.spec  # the hook on Plan._new looks for it here
    if isinstance(x._zarray, VirtualArray):
        name, target = gensym(), copy.copy(x._zarray)
        target.chunks = chunks
        return Array(name, target, spec, Plan._new(name, "rechunk", target))
    if cubed_name(getattr(x._plan, "function", None)) != "_from_array":
        return None
    function = x._plan.operation["pipeline"].config.function
    source = loaded_array(function)
    if not (any_source or isinstance(source, np.ndarray | CopyOnDisk)):
        return None
    return from_array(source, chunks, asarray=function.keywords["asarray"], spec=spec)
