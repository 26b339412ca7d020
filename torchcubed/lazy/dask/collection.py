"""What makes a lazy array pass for one of Dask's arrays and collections.

Libraries ask `isinstance(x, dask.array.Array)`, and load whatever fails that test. The array passes
through `__class__`, from the moment that anyone imports `dask.array`. A real subclass would have to
import Dask for everyone, and would inherit methods that build Dask's graphs.
"""

import importlib
import uuid
from functools import cache, partial
from typing import Any

import numpy as np

from torchcubed.lazy.dask.recognising import dasks_array_class
from torchcubed.lazy.write_through import is_masked

# Arrays are numbered from one in each process, and several processes may share a cluster.
_PROCESS = uuid.uuid4().hex


@cache
def _derived(ours: type, dasks: type) -> type:
    """A class to show to `isinstance`. It has no instances."""
    return type(ours.__name__, (ours, dasks), {"__module__": ours.__module__})


def _graphs() -> Any:
    return importlib.import_module("torchcubed.lazy.dask.graphs")


class DaskCollection:
    """The part of a lazy array that Dask's own code uses."""

    __array_priority__ = 12  # one more than Dask's

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        dasks = dasks_array_class()
        ours: type = type(self)
        return ours if dasks is None else _derived(ours, dasks)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        vars(object)["__class__"].__set__(self, kind)

    @property
    def dask(self: Any) -> Any:
        """A graph whose tasks read this array's chunks, from one computation of torchcubed's."""
        return _graphs().graph_of(self)

    @property
    def _meta(self: Any) -> np.ndarray:
        return (np.ma if is_masked(self) else np).zeros((0,) * self.ndim, self.dtype)

    @_meta.setter
    def _meta(self: Any, meta: Any) -> None:
        """Libraries correct Dask's guess of a result's dtype. A lazy array's is no guess."""
        if meta.dtype != self.dtype:
            raise TypeError(
                f"a lazy array of {self.dtype} cannot be declared {meta.dtype}: use astype"
            )

    @property
    def _name(self: Any) -> str:
        return self.name

    @property
    def _key_array(self: Any) -> np.ndarray:
        return np.array(self.__dask_keys__(), dtype=object)

    def __dask_graph__(self) -> Any:
        return self.dask

    def __dask_layers__(self: Any) -> tuple[str]:
        return (self.name,)

    def __dask_keys__(self: Any) -> list[Any]:
        def nested(key: tuple[Any, ...], counts: tuple[int, ...]) -> Any:
            return [nested((*key, i), counts[1:]) for i in range(counts[0])] if counts else key

        return nested((self.name,), self.numblocks) if self.ndim else [(self.name,)]

    def __dask_tokenize__(self: Any) -> tuple[str, str]:
        return _PROCESS, self.name

    # Collections are optimised together only if they have the same optimiser.
    @property
    def __dask_optimize__(self) -> Any:
        return _graphs().Array.__dask_optimize__

    @property
    def __dask_scheduler__(self) -> Any:
        return _graphs().Array.__dask_scheduler__

    def __dask_postcompute__(self) -> tuple[Any, tuple[()]]:
        return _graphs().finalize, ()

    def __dask_postpersist__(self: Any) -> tuple[Any, tuple[()]]:
        return partial(_graphs().rebuilt, self.name, self.chunks, self._meta, self.spec), ()
