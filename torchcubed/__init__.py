"""PyTorch as the backend of Cubed, and the Array API namespace that its chunks belong to.

>>> spec = cubed.Spec(allowed_mem="2GB", array_namespace=torchcubed)
"""

import sys as _sys

from torchcubed._imports import collector_paused as _collector_paused

with _collector_paused():
    # The namespace comes first: Cubed may look for it while it is being imported below.
    from torchcubed.array_api import *  # noqa: F403
    from torchcubed.array_api import __all__ as _standard
    from torchcubed.array_api.creation import array
    from torchcubed.compat.loading import import_cubed as _import_cubed

    _import_cubed()

    from torchcubed import lazy
    from torchcubed.diagnostics.explanation import explain
    from torchcubed.diagnostics.rehearsal import precompile
    from torchcubed.diagnostics.report import Report
    from torchcubed.hooks.installation import install as _install
    from torchcubed.lazy.pytorch.batches import map_batches
    from torchcubed.lazy.pytorch.dataset import ArrayDataset
    from torchcubed.lazy.pytorch.tiles import map_tiles
    from torchcubed.lazy.storing.persisting import persist
    from torchcubed.models.function import tensor_function

__version__ = "0.1.0"
__all__ = ["Report", "array", "explain", "lazy", "persist", "precompile"]
__all__ += ["ArrayDataset", "map_batches", "map_tiles", "tensor_function"]
__all__ += _standard
_sys.modules.update({f"{__name__}.{name}": globals()[name] for name in ("fft", "linalg")})

_install()
