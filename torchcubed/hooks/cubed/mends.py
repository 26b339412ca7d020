"""Faults of Cubed that everyday xarray code runs into, mended for torchcubed's Specs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torchcubed.plan.options import options_of


def groupby_reduction(
    original: Callable[..., Any], x: Any, by: Any, func: Any, *args: Any, **options: Any
) -> Any:
    """Cubed squeezes a chunk's labels, so that a single one has no axis left."""
    if options_of(x.spec):
        func = partial(_with_flat_labels, func)
    return original(x, by, func, *args, **options)


def _with_flat_labels(func: Callable[..., Any], chunk: Any, labels: Any, **options: Any) -> Any:
    return func(chunk, np.reshape(labels, -1), **options)
