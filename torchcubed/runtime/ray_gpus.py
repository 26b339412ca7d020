"""Making the tasks of Cubed's RayExecutor ask for a GPU, and use the one that they are given.

Ray is only ever found among the loaded modules, where Cubed's executor or a Ray worker put it.
"""

import copy
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torchcubed.devices.registry import driver
from torchcubed.runtime.computation import Computation

# Ray reuses a worker for tasks on other GPUs, but CUDA reads CUDA_VISIBLE_DEVICES only once in a
# process. So the worker keeps seeing all of its node's GPUs, and each task picks its own.
_ALL_VISIBLE = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
# Ray counts the GPU of an Apple chip too, and names it as in "M2-Pro".
_APPLE_CHIP = re.compile(r"accelerator_type:M\d(-\w+)?")


@dataclass(frozen=True)
class Request:
    """What a step's tasks ask of Ray. Each of its sets of devices has a CUDA device or "auto"."""

    devices: frozenset[tuple[str, ...]]
    share: float | None  # of a GPU, if the user chose

    def options(self, ray: Any) -> dict[str, Any]:
        if self.share is None and not any(map(_has_cuda_gpu, ray.nodes())):
            if self.devices == {("auto",)}:
                return {}
            raise ValueError(
                "device 'cuda' is not available: the Ray cluster has no GPU for it, so its tasks "
                "would wait for ever. Choose device='cpu' or 'auto', or, if the cluster adds GPU "
                "nodes on demand, pass RayExecutor(num_gpus=1)"
            )
        return {"num_gpus": self.share or 1, "runtime_env": _ALL_VISIBLE}

    def use_the_one_given(self, computation: Computation) -> None:
        given = sys.modules["ray"].get_gpu_ids()
        if not given:
            return
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        index = visible.split(",").index(str(given[0])) if visible else int(given[0])
        for names in self.devices:
            if names != ("auto",) or driver("cuda").devices():
                computation.narrow(names, (f"cuda:{index}",))


def _has_cuda_gpu(node: dict[str, Any]) -> bool:
    resources = node["Resources"] if node["Alive"] else {}
    return bool(resources.get("GPU")) and not any(map(_APPLE_CHIP.fullmatch, resources))


Ask = Callable[[set[tuple[str, ...]]], Request | None]


def prepare(executor: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any], Ask]:
    """The executor and options without `num_gpus`, which Cubed does not know, and how to ask."""
    module = sys.modules.get("cubed.runtime.executors.ray")
    if module is None or not isinstance(executor, module.RayExecutor):
        return executor, options, lambda devices: None
    # The executor gives `ray.remote` fixed options, and has no way to add to them.
    if not isinstance(module.ray, _Ray):
        module.ray = _Ray(module.ray)  # type: ignore[attr-defined]
    executor = copy.copy(executor)
    executor.kwargs, options = dict(executor.kwargs), dict(options)
    share = options.pop("num_gpus", executor.kwargs.pop("num_gpus", None))
    if share is not None and not (isinstance(share, int | float) and 0 <= share <= 1):
        raise ValueError(f"num_gpus={share!r} must be from 0 to 1: a task uses one GPU at most")

    def ask(devices: set[tuple[str, ...]]) -> Request | None:
        wanting = {each for each in devices if any(n.startswith(("cuda", "auto")) for n in each)}
        return Request(frozenset(wanting), share) if wanting and share != 0 else None

    return executor, options, ask


class _Ray:
    """Ray as Cubed's executor sees it. A task that carries no `Request` is submitted as before."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ray, name)

    def remote(self, **options: Any) -> Callable[[Any], Any]:
        def decorate(function: Any) -> Any:
            plain = self._ray.remote(**options)(function)
            variants: dict[Any, Any] = {None: plain}

            def submit(*args: Any, **kwargs: Any) -> Any:
                gpus: Any = getattr(kwargs.get("config"), "gpus", None)
                if gpus not in variants:
                    if not self._ray.is_initialized():
                        self._ray.init()  # as the first task would
                    # Given to the decorator, num_gpus would start a new worker for each task.
                    variants[gpus] = plain.options(**gpus.options(self._ray))
                return variants[gpus].remote(*args, **kwargs)

            return SimpleNamespace(remote=submit)

        return decorate
