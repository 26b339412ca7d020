"""Making imports cheap. This module comes before torch, so it needs only the standard library."""

import gc
import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


@contextmanager
def collector_paused() -> Iterator[None]:
    """A large import makes objects that last, so searching them for garbage only slows it."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # the pair moves them to the oldest generation unsearched
            gc.freeze()
            gc.unfreeze()
        gc.enable()


@contextmanager
def postponed(*names: str) -> Iterator[None]:
    """Meanwhile `import name` gives a stand-in, which imports the package when it is first used."""
    absent = (name for name in names if name not in sys.modules)
    stand_ins = [_StandIn(spec) for spec in map(importlib.util.find_spec, absent) if spec]
    sys.modules.update({each.__name__: each for each in stand_ins})
    try:
        yield
    finally:
        for each in stand_ins:
            _withdraw(each)


class _StandIn(ModuleType):
    def __init__(self, spec: Any) -> None:
        super().__init__(spec.name)
        self.__spec__ = spec

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "__version__":
            return importlib.metadata.version(self.__name__)
        _withdraw(self)
        return getattr(importlib.import_module(self.__name__), attribute)


def _withdraw(stand_in: _StandIn) -> None:
    if sys.modules.get(stand_in.__name__) is stand_in:
        del sys.modules[stand_in.__name__]
