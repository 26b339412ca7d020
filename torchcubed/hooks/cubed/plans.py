"""Building plans in linear time, and handing them to torchcubed's planner and runtime."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cubed import Array, utils
from cubed.core import plan as cubed_plan
from cubed.core.array import CoreArray, check_array_specs
from cubed.core.plan import FinalizedPlan, Plan
from cubed.spec import Spec

from torchcubed._task import running
from torchcubed.compat.frames import users_call
from torchcubed.compat.linked_plans import LinkedPlan, whole_dag
from torchcubed.compat.writes import noted_writes
from torchcubed.hooks.cubed import processes, stacks
from torchcubed.hooks.replacing import replace_function, replace_method
from torchcubed.lazy.dask.recognising import staged_sources
from torchcubed.lazy.operands import configured_spec
from torchcubed.lazy.storing.preparing import execute_writes
from torchcubed.plan.declared import Declared
from torchcubed.plan.options import options_of
from torchcubed.runtime import budget, clusters, execution, executors, scratch
from torchcubed.runtime.schedule import finalize, fitted_to, schedule_of


def install() -> None:
    replace_function(Plan._new.__func__, _new)  # type: ignore[attr-defined]
    replace_method(Array, "__init__", _init)
    replace_function(cubed_plan.arrays_to_dag, _arrays_to_dag)
    replace_function(utils.extract_stack_summaries, stacks.summaries)
    replace_function(Plan.arrays_to_plan.__func__, _arrays_to_plan)  # type: ignore[attr-defined]
    replace_method(Plan, "_finalize", _finalize)
    replace_method(FinalizedPlan, "execute", _execute)


def _new(original: Callable[..., Plan], cls: type[Plan], *args: Any, **kwargs: Any) -> Any:
    sources = [each for each in args if isinstance(each, CoreArray)]
    if not sources:  # Cubed hands the Spec only to the array, which it makes next
        return _AwaitingSpec(original, cls, args, kwargs)
    return _plan(check_array_specs(sources), original, cls, args, kwargs)


class _AwaitingSpec(NamedTuple):
    """The call that plans an array which reads no other, such as a constant or a store."""

    new: Callable[..., Plan]
    cls: type[Plan]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _init(
    original: Callable[..., None], array: Array, name: str, zarray: Any, spec: Any, plan: Any
) -> None:
    if isinstance(plan, _AwaitingSpec):
        plan = _plan(spec or configured_spec(), *plan)
    original(array, name, zarray, spec, plan)


def _plan(
    spec: Spec, original: Callable[..., Plan], cls: type[Plan], args: Any, kwargs: dict[str, Any]
) -> Plan:
    if options_of(spec) is None:
        return original(cls, *args, **kwargs)
    with stacks.briefly():
        own = original(cls, *(each for each in args if not isinstance(each, CoreArray)), **kwargs)
    plan = LinkedPlan(own, [each for each in args if isinstance(each, CoreArray)])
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
    finalized = finalize(plan, spec, original.__wrapped__, *choices)
    if noted_writes(plan.dag):  # a transaction may have to plan parts of it anew
        finalized._torchcubed_writes = plan, choices  # type: ignore[attr-defined]
    return finalized


def _execute(
    original: Callable[..., None],
    plan: FinalizedPlan,
    executor: Any = None,
    callbacks: Any = None,
    resume: bool | None = None,
    spec: Spec | None = None,
    **options: Any,
) -> None:
    def run(finalized: FinalizedPlan, resumes: bool | None) -> None:
        _run(original, finalized, executor, callbacks, resumes, options)

    def run_part(part: Plan | None, resumes: bool) -> None:
        run(plan if part is None else part._finalize(*choices), resumes)

    def again(part: Plan) -> None:
        part._finalize(*choices).execute(executor, callbacks, resume, spec, **options)

    with running(None):  # a chunk function may start a computation of its own
        if schedule_of(plan) is None:
            original(plan, executor, callbacks, resume, spec, **options)
        elif hasattr(plan, "_torchcubed_writes"):
            built, choices = plan._torchcubed_writes
            in_process = executors.is_in_process(executor)
            execute_writes(built, run_part, again, in_process=in_process, resume=bool(resume))
        else:
            run(plan, resume)


def _run(
    cubed_execute: Callable[..., None],
    plan: FinalizedPlan,
    executor: Any,
    callbacks: Any,
    resume: bool | None,
    options: dict[str, Any],
) -> None:
    """Fit one of torchcubed's plans to the executor's workers, and run its tasks."""
    schedule = schedule_of(plan)
    assert schedule is not None
    chosen = executors.chosen_options(executor, options)
    local = executors.local_workers(executor, options, schedule.spec)
    spec = budget.with_refitted_memory(schedule.spec, local, schedule.steps.values())
    with clusters.connected(executor, chosen, spec) as cluster:
        workers = cluster.workers if cluster else local
        plan = fitted_to(plan, schedule, workers, executors.is_in_process(executor))
        schedule = schedule_of(plan) or schedule
        ops = (op for step in schedule.steps.values() for op in step.ops)
        with staged_sources(ops, spec, executors.is_in_process(executor)):
            execution.execute(
                plan, schedule, cubed_execute, executor, cluster, callbacks, resume, dict(options)
            )
