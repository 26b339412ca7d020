"""PyTorch as the backend of Cubed."""

from torchcubed.array_api import *  # noqa: F403
from torchcubed.array_api import __all__ as __all__
