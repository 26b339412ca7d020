"""The user's own names for the arrays and steps of a plan: paths, variables and calls."""

from typing import Any

from torchcubed.compat.frames import users_array_names
from torchcubed.compat.functions import loaded_array
from torchcubed.compat.internals import extract_array_names_from_stack_summaries
from torchcubed.compat.stores import address_of
from torchcubed.diagnostics.wording import first
from torchcubed.plan.reduction import Reduction
from torchcubed.plan.steps import Op, Role, Step
from torchcubed.runtime.schedule import Schedule

_MOST_OUTPUTS = 3


class Names:
    """Made while the user's call is running, as only its frame knows the results' variables."""

    def __init__(self, schedule: Schedule) -> None:
        self._built = schedule.built
        self._producers = {
            name: op for step in schedule.steps.values() for name, op in step.producers.items()
        }
        steps = enumerate(schedule.steps.values(), 1)
        self._numbers = {name: number for number, step in steps for name in step.producers}
        stacks = [stack for _, stack in self._built.nodes(data="stack_summaries") if stack]
        self._given = extract_array_names_from_stack_summaries(stacks)
        self._given |= users_array_names()
        stored = {v.name: v.target for v in schedule.variables.values() if v.role is Role.EXTERNAL}
        stored |= {
            name: loaded_array(op.function) for name, op in self._producers.items() if op.loads
        }
        self._given |= _short_paths(stored)

    def given(self, array: str) -> str | None:
        """The end of its path, or else its variable."""
        return self._given.get(array)

    def call(self, op: Op) -> str:
        """What the user wrote: "std" for each of the operations that make a standard deviation."""
        written = self._written(op)
        # A label such as "apply_gufunc(smooth)" says more than the call.
        call = written if written and "(" not in op.label else op.label
        is_partial = isinstance(op.function, Reduction) and op.outputs[0] not in self._built
        return f"partial {call}" if is_partial else call

    def of_array(self, array: str) -> str:
        op = self._producers.get(array)
        made = op and f"{self.call(op)} (step {self._numbers[array]})"
        return self.given(array) or made or "an array in memory"

    def calls(self, step: Step) -> list[str]:
        """A step's calls, without the copies that a library adds, as xarray does to broadcast."""
        ops = [op for op in step.ops if self._written(op) or not op.traits.copies] or step.ops
        calls = dict.fromkeys(map(self.call, ops))
        whole = {f"partial {call}" for call in calls}
        return [call for call in calls if call not in whole]

    def of_step(self, step: Step) -> str:
        named = list(dict.fromkeys(filter(None, map(self.given, step.outputs))))
        shown, others = first(named, _MOST_OUTPUTS, "array")
        calls = ", ".join(self.calls(step))
        return f"{', '.join([*shown, *others])}: {calls}" if named else calls

    def _written(self, op: Op) -> str | None:
        return self._built.nodes.get(op.origin, {}).get("users_call")


def _short_paths(arrays: dict[str, Any]) -> dict[str, str]:
    """Each path from its store's own name on, with as many parents as tell them all apart."""
    paths = {
        # The query of a signed URL is a secret.
        name: tuple(part.partition("?")[0] if at.is_remote else part for part in at.parts)
        for name, array in arrays.items()
        if (at := address_of(array)) and at.parts
    }
    starts = {}
    for name, parts in paths.items():
        stores = [index for index, part in enumerate(parts) if part.endswith((".zarr", ".zip"))]
        inner = [part for part in (getattr(arrays[name], "path", "") or "").split("/") if part]
        starts[parts] = stores[-1] if stores else max(len(parts) - len(inner) - 1, 0)
    parents = 0
    while len(set((ends := _ends(starts, parents)).values())) < len(ends):
        parents += 1
    return {name: "/".join(ends[parts]).replace("//", "/") for name, parts in paths.items()}


def _ends(starts: dict[tuple[str, ...], int], parents: int) -> dict[Any, tuple[str, ...]]:
    return {parts: parts[max(start - parents, 0) :] for parts, start in starts.items()}
