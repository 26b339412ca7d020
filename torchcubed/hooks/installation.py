"""Every place where torchcubed changes Cubed. None has any effect on a plain Spec.

Each replacement takes the function that it replaces as its first argument.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import zarr
from cubed.array_api import creation_functions, dtypes
from cubed.array_api.array_object import Array
from cubed.core import array as core_array
from cubed.core import groupby, indexing, ops
from cubed.core.plan import FinalizedPlan, Plan
from cubed.spec import Spec

from torchcubed._task import running
from torchcubed.hooks import xarray
from torchcubed.hooks.cubed import arrays, mends, specs, targets
from torchcubed.hooks.cubed.namespace import TaskNamespace
from torchcubed.hooks.replacing import replace_function, replace_method, when_imported
from torchcubed.plan.options import options_of
from torchcubed.runtime import execution
from torchcubed.runtime.schedule import finalize, fitted_to, schedule_of
from torchcubed.runtime.task import direct_reads


def install() -> None:
    if isinstance(ops.nxp, TaskNamespace):
        return
    replace_method(Spec, "__init__", specs.init)
    replace_method(Spec, "__eq__", specs.equals)
    replace_method(Spec, "__repr__", specs.describe)
    for name, option in specs.PROPERTIES.items():
        setattr(Spec, name, option)
    replace_function(core_array.check_array_specs, specs.common_spec)

    replace_function(creation_functions.asarray, arrays.taking_tensors)
    replace_function(ops.from_array, arrays.taking_tensors)
    replace_function(ops._store_array, targets.store_array)
    replace_method(core_array.CoreArray, "__init__", arrays.init)
    replace_method(core_array.CoreArray, "_read_stored", arrays.read_result)
    Array.device = property(functools.partial(arrays.device, Array.device.fget))  # type: ignore[attr-defined, method-assign]
    Array.to_device = property(arrays.to_device_method)  # type: ignore[attr-defined]

    replace_function(Plan.arrays_to_plan.__func__, _arrays_to_plan)  # type: ignore[attr-defined]
    replace_method(Plan, "_finalize", _finalize)
    replace_method(FinalizedPlan, "execute", _execute)
    replace_method(zarr.Array, "__getitem__", direct_reads.getitem)

    replace_function(indexing.index, mends.index)
    replace_function(creation_functions._arange, mends.arange)
    replace_function(dtypes._promote_scalars, mends.promote_scalars)
    replace_function(groupby.groupby_reduction, mends.groupby_reduction)
    when_imported("flox.cubed", mends.mend_flox)
    xarray.install()

    outside = ops.nxp
    namespace = TaskNamespace(outside)
    for name, module in list(sys.modules.items()):
        is_cubeds = name.startswith("cubed.") and not name.startswith("cubed.tests")
        if is_cubeds and getattr(module, "nxp", None) is outside:
            module.nxp = namespace  # type: ignore[attr-defined]


def _arrays_to_plan(original: Callable[..., Plan], cls: type[Plan], *arrays: Any) -> Plan:
    plan = original(cls, *arrays)
    if options_of(spec := core_array.check_array_specs(arrays)):
        plan._torchcubed = spec  # type: ignore[attr-defined]
    return plan


def _finalize(
    original: Any,
    plan: Plan,
    optimize_graph: bool = True,
    optimize_function: Any = None,
    compile_function: Any = None,
) -> FinalizedPlan:
    choices = (optimize_graph, optimize_function, compile_function)
    if (spec := getattr(plan, "_torchcubed", None)) is None:
        return original(plan, *choices)
    # Past Cubed's cache, which would keep the last 128 plans and the arrays in them alive.
    return finalize(plan, spec, original.__wrapped__, *choices)


def _execute(
    original: Callable[..., None],
    plan: FinalizedPlan,
    executor: Any = None,
    callbacks: Any = None,
    resume: bool | None = None,
    spec: Spec | None = None,
    **options: Any,
) -> None:
    with running(None):  # a chunk function may start a computation of its own
        if schedule := schedule_of(plan := fitted_to(plan, executor, options)):
            execution.execute(plan, schedule, original, executor, callbacks, resume, options)
        else:
            original(plan, executor, callbacks, resume, spec, **options)
