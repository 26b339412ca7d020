"""Building plans in linear time, and handing them to torchcubed's planner and runtime."""

import sys
from collections.abc import Callable
from typing import Any

from cubed import utils
from cubed.core import plan as cubed_plan
from cubed.core.array import CoreArray, check_array_specs
from cubed.core.plan import FinalizedPlan, Plan
from cubed.spec import Spec

from torchcubed._task import running
from torchcubed.compat.chains import LinkedPlan, whole_dag
from torchcubed.compat.frames import users_call
from torchcubed.hooks.cubed import processes, stacks
from torchcubed.hooks.replacing import replace_function, replace_method
from torchcubed.plan.declared import Declared
from torchcubed.plan.options import options_of
from torchcubed.runtime import clusters, default_memory, execution, executors, scratch
from torchcubed.runtime.schedule import finalize, fitted_to, schedule_of


def install() -> None:
    replace_function(Plan._new.__func__, _new)  # type: ignore[attr-defined]
    replace_function(cubed_plan.arrays_to_dag, _arrays_to_dag)
    replace_function(utils.extract_stack_summaries, stacks.summaries)
    replace_function(Plan.arrays_to_plan.__func__, _arrays_to_plan)  # type: ignore[attr-defined]
    replace_method(Plan, "_finalize", _finalize)
    replace_method(FinalizedPlan, "execute", _execute)


def _new(original: Callable[..., Plan], cls: type[Plan], *args: Any, **kwargs: Any) -> Plan:
    sources = [each for each in args if isinstance(each, CoreArray)]
    # Cubed plans an array that reads nothing before it makes it, so only the caller has its Spec.
    spec = check_array_specs(sources) if sources else sys._getframe(2).f_locals.get("spec")
    if options_of(spec) is None:
        return original(cls, *args, **kwargs)
    with stacks.briefly():
        own = original(cls, *(each for each in args if not isinstance(each, CoreArray)), **kwargs)
    plan = LinkedPlan(own, sources)
    plan.operation["users_call"] = users_call()
    if isinstance(plan.function, Declared):
        plan.operation["func_name"] = plan.function.label
    elif plan.operation["func_name"] == "_new":  # torchcubed called, and none of Cubed's functions
        plan.operation["func_name"] = plan.operation["op_name"]
    return plan


def _arrays_to_dag(original: Callable[..., Any], *arrays: Any) -> Any:
    if options_of(check_array_specs(arrays)) is None:
        return original(*arrays)
    return whole_dag([x._plan for x in arrays if hasattr(x, "_plan")])


def _arrays_to_plan(original: Callable[..., Plan], cls: type[Plan], *arrays: Any) -> Plan:
    plan = original(cls, *arrays)
    if options_of(spec := check_array_specs(arrays)):
        plan._torchcubed = spec  # type: ignore[attr-defined]
        lazy = [array for array in arrays if isinstance(array, CoreArray)]
        processes.adopt(plan, lazy)
        for array in lazy:
            scratch.keep_result(array)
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
        if (schedule := schedule_of(plan)) is None:
            original(plan, executor, callbacks, resume, spec, **options)
            return
        chosen = executors.chosen_options(executor, options)
        local = executors.local_workers(executor, options, schedule.spec)
        spec = default_memory.refitted(schedule.spec, local, schedule.steps.values())
        with clusters.connected(executor, chosen, spec) as cluster:
            workers = cluster.workers if cluster else local
            plan = fitted_to(plan, schedule, workers, executors.is_in_process(executor))
            schedule = schedule_of(plan) or schedule
            execution.execute(
                plan, schedule, original, executor, cluster, callbacks, resume, options
            )
