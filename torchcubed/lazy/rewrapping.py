"""Giving other chunks to an array whose source is not cut into any, which needs no copy."""

import copy

import numpy as np

from torchcubed.compat.functions import cubed_name, loaded_array
from torchcubed.compat.internals import (
    VirtualArray,
    cubed_from_array,
    plan_of,
    source_array,
    storage_of,
)
from torchcubed.lazy.build import Lazy, Shape
from torchcubed.lazy.source_copies import CopyOnDisk


def rewrapped(x: Lazy, chunks: Shape, any_source: bool) -> Lazy | None:
    """The source of `x` in other chunks, if it is constant, in memory, or may be `any_source`."""
    spec = x.spec
    if isinstance(storage_of(x), VirtualArray):
        target = copy.copy(storage_of(x))
        target.chunks = chunks
        return source_array("rechunk", target, spec)
    if cubed_name(getattr(plan_of(x), "function", None)) != "_from_array":
        return None
    function = plan_of(x).operation["pipeline"].config.function
    source = loaded_array(function)
    if not (any_source or isinstance(source, np.ndarray | CopyOnDisk)):
        return None
    return cubed_from_array(source, chunks, asarray=function.keywords["asarray"], spec=spec)
