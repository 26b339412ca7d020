"""Computing parts of a plan's results as they are asked for, in the calling thread.

Nothing is stored. A chunk that one step needs from another is made then and there, so the plan
should have no step whose every chunk depends on much of an array.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed._task import current_task, running
from torchcubed.chunks import values
from torchcubed.chunks.regions import Selection, select, simplest
from torchcubed.chunks.values import Value
from torchcubed.devices.cpu import BLAS_LIMIT, use_threads
from torchcubed.devices.driver import CPU
from torchcubed.devices.names import resolve_devices
from torchcubed.devices.precision import default_modes
from torchcubed.devices.registry import driver
from torchcubed.kernels.evaluate import evaluate
from torchcubed.kernels.tiers import computation_ended
from torchcubed.plan.grid import Coords, Grid, Region
from torchcubed.plan.steps import Role, Step, Variable
from torchcubed.runtime.budget import allowed_bytes, check_device_fits, share_device
from torchcubed.runtime.placement import usable_devices
from torchcubed.runtime.task.entry import new_task, say_where
from torchcubed.runtime.task.evaluation import Evaluation
from torchcubed.runtime.task.exchange import Exchange, Fill
from torchcubed.runtime.task.joins import Join, join_along, stretches

# Beyond this, joined chunks leave the caches, and save no calls that matter.
_MOST_JOINED_BYTES = 64 << 20


class Wanted(NamedTuple):
    """A part of an array, and the memory to put it in."""

    name: str
    selection: Selection
    out: np.ndarray


class OnDemand:
    """Threads may share one whose steps are all `on_cpu`."""

    def __init__(self, steps: Sequence[Step], *, on_cpu: bool) -> None:
        self.makers = {name: step for step in steps for name in step.outputs}
        self.devices = {step: CPU if on_cpu else _device_for(step) for step in steps}
        self.on_cpu = set(self.devices.values()) <= {CPU}
        self.exchange = Exchange()
        rereads = Counter[str]()
        for step in steps:
            rereads.update(step.rereads)
        self.reused = {name for name, count in rereads.items() if count > 1}
        # The steps whose chunks another step reads.
        self.awaited = {self.makers[name] for name in rereads if name in self.makers}

    @property
    def task_bytes(self) -> int:
        """What a read holds at least. A step may have to wait for a chunk of another."""
        largest = sorted((step.task_bytes for step in self.devices), reverse=True)
        return sum(largest[: 1 + len(self.awaited)])

    def read(self, wanted: Sequence[Wanted], spare_bytes: int, cores: int) -> None:
        """Fill each `out`. `spare_bytes` are for joining small chunks, and keeping reused ones."""
        by_step = defaultdict[Step, list[Wanted]](list)
        for each in wanted:
            by_step[self.makers[each.name]].append(each)
        reading, before = _Reading(self, spare_bytes // 2, cores), use_threads(cores)
        try:
            with default_modes(), BLAS_LIMIT.held(cores):
                for step, parts in by_step.items():
                    reading.fill(step, parts)
        finally:
            use_threads(before)

    def close(self) -> None:
        computation_ended()
        for kind in {device.type for device in self.devices.values()}:
            driver(kind).release()


def _device_for(step: Step) -> torch.device:
    device = usable_devices(step.devices, resolve_devices(step.devices), step.task_bytes)[0]
    if device != CPU:
        check_device_fits(step, str(device), allowed_bytes(step, device, step.task_bytes))
    return device


class _Reading:
    """One read, and the chunks that it keeps because it may want them again."""

    def __init__(self, plan: OnDemand, room: int, cores: int) -> None:
        self._plan, self._room, self._cores = plan, room, cores
        self._kept: dict[Any, Any] = {}  # the least recently used first
        self._kept_bytes = 0

    def fill(self, step: Step, parts: Sequence[Wanted]) -> None:
        grids = {each.name: step.grid_of(each.name) for each in parts}
        places = {
            coords
            for name, selection, _ in parts
            for coords in itertools.product(*_chunks_of(selection, grids[name]))
        }

        def put(first: Coords, last: Coords, made: dict[str, Any]) -> None:
            for name, selection, out in parts:
                _copy(made[name], grids[name].spanned(first, last), selection, out)

        with self._evaluating(step) as evaluation:
            for run in self._runs(step, places):
                if len(run) > 1 and (join := join_along(step, run, 0)):
                    with _blaming(step, evaluation, run[0]):
                        put(run[0], run[-1], self._joined(step, evaluation, join))
                    continue
                for coords in run:
                    put(coords, coords, self._outputs(step, evaluation, coords))

    def _runs(self, step: Step, places: set[Coords]) -> Iterator[Sequence[Coords]]:
        """The chunks in the order of the step's walk. Neighbours that may be joined form a run."""
        plan, axis = self._plan, step.walk.axis or 0
        order = sorted(places, key=lambda at: (at[:axis], at[axis + 1 :], at[axis]))
        is_plain = step.walk.axis is None and not (step.options.debug or step in plan.awaited)
        if not is_plain or plan.devices[step] != CPU:
            yield from ([at] for at in order[:: -1 if step.walk.backward else 1])
            return
        limit = max(1, min(self._room, _MOST_JOINED_BYTES) // max(step.task_bytes, 1))
        for _, run in itertools.groupby(enumerate(order), lambda x: (x[1][0] - x[0], x[1][1:])):
            yield from stretches([at for _, at in run], limit)

    @contextmanager
    def _evaluating(self, step: Step) -> Iterator[Evaluation]:
        device = self._plan.devices[step]
        task = new_task(step, device, tasks_ahead=0)
        task.threads = lambda: self._cores
        if device != CPU:
            allowed = allowed_bytes(step, device, step.task_bytes)
            task.workspace = share_device(step, allowed, 1).workspace
        with running(task), driver(device.type).task_scope(device):
            yield Evaluation(step, partial(self._fetch, step), partial(self._filler, step))

    def _outputs(self, step: Step, evaluation: Evaluation, coords: Coords) -> dict[str, Any]:
        """One chunk of each output, on the host."""

        def make() -> Any:
            with _blaming(step, evaluation, coords):
                return values.to_host(evaluation.outputs(coords))

        return self._keeping((step, coords), make) if step in self._plan.awaited else make()

    def _joined(self, step: Step, evaluation: Evaluation, join: Join) -> dict[str, Any]:
        evaluate(results := evaluation.joined(join))
        return dict(zip(step.outputs, map(values.to_host, results), strict=True))

    def _filler(self, step: Step, variable: Variable) -> Fill | None:
        plan = self._plan
        is_shared = variable.name in plan.makers or variable.name in plan.reused
        return None if is_shared else plan.exchange.filler(step, variable, lambda *_: None)

    def _fetch(
        self,
        step: Step,
        variable: Variable,
        coords: Coords,
        load: Callable[[], Value] | None = None,
    ) -> Value:
        plan, name, device = self._plan, variable.name, self._plan.devices[step]
        if name in plan.makers and load is None:
            made = self._made(plan.makers[name], variable, coords)
            return values.map_fields(lambda array: values.from_host(array, device), made)
        read = partial(plan.exchange.fetch, step, variable, coords, device, load, lambda *_: None)
        if name not in plan.reused or variable.role is Role.VIRTUAL:
            return read()
        edges = [(each.start, each.stop) for each in variable.grid.region(coords)]
        return self._keeping((name, device, *edges), read)

    def _made(self, step: Step, variable: Variable, coords: Coords) -> Any:
        """A chunk of an array that another step makes, on the host."""
        if step.grid_of(variable.name) == variable.grid:
            with self._evaluating(step) as evaluation:
                return self._outputs(step, evaluation, coords)[variable.name]
        out = np.empty(variable.grid.shape(coords), variable.dtype)
        self.fill(step, [Wanted(variable.name, variable.grid.region(coords), out)])
        return out

    def _keeping(self, key: Any, bring: Callable[[], Any]) -> Any:
        if (value := self._kept.pop(key, None)) is None:
            value = bring()
            self._kept_bytes += values.held_bytes(value)
        self._kept[key] = value
        while self._kept_bytes > self._room:
            self._kept_bytes -= values.held_bytes(self._kept.pop(next(iter(self._kept))))
        return value


@contextmanager
def _blaming(step: Step, evaluation: Evaluation, coords: Coords) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if task := current_task():
            say_where(error, step, coords, task, evaluation.failed)
        raise


def _chunks_of(selection: Selection, grid: Grid) -> Iterator[Sequence[int]]:
    """Along each axis, the chunks that hold a part of the selection."""
    for axis, part in enumerate(selection):
        if isinstance(part, slice):
            yield grid.covering(axis, part.start, part.stop)
        else:
            yield sorted({grid.covering(axis, at, at + 1).start for at in part.tolist()})


def _copy(block: np.ndarray, region: Region, selection: Selection, out: np.ndarray) -> None:
    """Copy to `out` the elements of the selection that are in `block`, which holds `region`."""
    taken, placed = [], []
    for held, part in zip(region, selection, strict=True):
        if isinstance(part, slice):
            start, stop = max(held.start, part.start), min(held.stop, part.stop)
            first, last = start - part.start, stop - part.start
        else:
            first, last = np.searchsorted(part, (held.start, held.stop)).tolist()
        if first >= last:
            return
        placed.append(slice(first, last))
        if isinstance(part, slice):
            taken.append(slice(start - held.start, stop - held.start))
        else:
            taken.append(simplest(part[first:last] - held.start))
    out[tuple(placed)] = select(block, tuple(taken))
