"""The names of Cubed that the rest of torchcubed uses. Only `compat` and `hooks` import Cubed."""

# ruff: noqa: F401
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cubed
from cubed import Array as CubedArray
from cubed import compute as cubed_compute
from cubed import config
from cubed import plan as cubed_plan
from cubed.array_api import creation_functions
from cubed.array_api.creation_functions import empty_virtual_array, offsets_virtual_array
from cubed.core import ops
from cubed.core.array import CoreArray, check_array_specs, gensym

# The public form only adds a slow search for a `block_id` keyword, which no caller here needs.
from cubed.core.ops import _general_blockwise as general_blockwise
from cubed.core.plan import FinalizedPlan, Plan, intermediate_store
from cubed.primitive.blockwise import ChunkKey, ChunkKeys, FunctionArgs
from cubed.primitive.memory import get_buffer_copies
from cubed.runtime.backup import use_backups_default
from cubed.runtime.create import create_executor
from cubed.runtime.executors.local import (
    ProcessesExecutor,
    SingleThreadedExecutor,
    ThreadsExecutor,
    check_runtime_memory,
    run_func_processes,
    run_func_threads,
    unpickle_and_call,
)
from cubed.runtime.pipeline import visit_nodes
from cubed.runtime.types import (
    Callback,
    ComputeStartEvent,
    CubedPipeline,
    OperationEndEvent,
    OperationStartEvent,
    TaskEndEvent,
)
from cubed.runtime.utils import execute_with_stats, handle_callbacks
from cubed.spec import Spec, spec_from_config
from cubed.storage.store import get_storage_name, is_storage_array
from cubed.storage.stores.zarr_python_v3 import ZarrV3ArrayGroup
from cubed.storage.types import ArrayMetadata
from cubed.storage.virtual import (
    VirtualArray,
    VirtualEmptyArray,
    VirtualFullArray,
    VirtualInMemoryArray,
    VirtualOffsetsArray,
)
from cubed.storage.zarr import LazyZarrArray, open_if_lazy_zarr_array
from cubed.utils import (
    convert_to_bytes,
    extract_array_names_from_stack_summaries,
    is_local_path,
    memory_repr,
    normalize_chunks,
    to_chunksize,
)
from cubed.vendor.dask.utils import has_keyword


def function_copy(function: Any) -> Callable[..., Any]:
    """A function that goes on doing what this one does now, after a hook has changed it."""
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__qualname__ = function.__qualname__
    return copy


# The hooks send these names to `torchcubed.lazy`, which is itself built on what Cubed's do.
cubed_asarray = function_copy(creation_functions.asarray)
cubed_from_array = function_copy(ops.from_array)
cubed_from_zarr = function_copy(ops.from_zarr)
cubed_full = function_copy(creation_functions.full)
cubed_map_blocks = function_copy(ops.map_blocks)


def public_names() -> dict[str, Any]:
    """All that `cubed` and `cubed.array_api` export."""
    modules = (cubed.array_api, cubed)
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def source_array(label: str, storage: Any, spec: Spec) -> Any:
    """A lazy array that is read from `storage`, and needs no computing."""
    name = gensym()
    return CubedArray(name, storage, spec, Plan._new(name, label, storage))


def storage_of(x: Any) -> Any:
    """What holds a lazy array's values, or will: a Zarr array, a planned one or a virtual one."""
    return x._zarray


def plan_of(x: Any) -> Any:
    """Cubed's plan of a lazy array. On torchcubed's Specs it is mostly a `LinkedPlan`."""
    return x._plan
