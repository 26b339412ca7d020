"""Copying the modules in a callable around other tensors, so that the caller's stay as they are."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from inspect import getattr_static
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from torchcubed.devices.torch_internals import hook_tables
from torchcubed.devices.torch_internals.dynamo import (
    compiled_alike,
    keep_compiled_call,
    uncompiled_module,
)
from torchcubed.models.references import (
    CONTAINERS,
    Compiled,
    adds_hooks,
    compilation_of,
    globals_of,
    is_users_callable,
    is_users_object,
    reachable,
)


class Structure:
    """The modules and tensors that a callable holds now. Tensors are known by their `id`."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._holders: defaultdict[int, list[int]] = defaultdict(list)
        self._found = found = list(reachable(function))  # kept, so that no `id` is reused
        parts = {id(each): held for each, held in found}
        for each, held in found:
            for part in held:
                self._holders[id(part)].append(id(each))
            if isinstance(each, MethodType) and is_users_object(each.__self__):
                # A copied method has a copy of its owner, which everything else must then use too.
                self._holders[id(each)].append(id(each.__self__))
        self._modules = [each for each, _ in found if isinstance(each, nn.Module)]

        tables = [each for module in self._modules for each in _hooks_of(module)]
        self._hooks = [each for each in tables if callable(each) and is_users_callable(each)]
        self.has_hooks = bool(self._hooks) or any(adds_hooks(each) for each, _ in found)
        self._compiled = [each for each, _ in found if compilation_of(each)]
        by_class = [m for m in self._modules if compilation_of(getattr_static(type(m), "forward"))]
        self.is_compiled = bool(self._compiled or by_class)
        inside = {id(each) for each, _ in reachable([*self._compiled, *by_class])}
        self.has_eager_modules = any(id(uncompiled_module(m)) not in inside for m in self._modules)

        # A module's containers are its own. A function's may be there to collect its results.
        owned: list[Any] = list(self._modules)
        self._owned = set(map(id, owned))
        for each in owned:
            for part in parts[id(each)]:
                if isinstance(part, CONTAINERS) and id(part) not in self._owned:
                    self._owned.add(id(part))
                    owned.append(part)

        def tensors_in(holders: Iterable[Any]) -> dict[int, torch.Tensor]:
            held = (part for each in holders for part in parts[id(each)])
            return {id(part): part for part in held if isinstance(part, torch.Tensor)}

        self.tensors = tensors_in(
            [*owned, *(each for each, _ in found if not isinstance(each, CONTAINERS))]
        )
        if any(map(nn.parameter.is_lazy, self.tensors.values())):
            raise ValueError(
                "the module has lazy parameters, which each worker would fill with other random "
                "values: call it once before computing"
            )
        # The tensors that a module may write to, even in eval mode.
        self.state = {
            key for key, tensor in tensors_in(owned).items() if not isinstance(tensor, nn.Parameter)
        }
        for module in filter(_writes_parameters, self._modules):
            self.state.update(map(id, module.parameters(recurse=False)))

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors.values())

    def replica(self, values: dict[int, torch.Tensor], *, casts: bool = False) -> Any:
        """A copy in eval mode, with `values` for its tensors. Only its state is not shared.

        With `casts`, each outermost module gets floats in the dtype of its parameters.
        """
        copier = self._copier(
            {key: value.clone() if key in self.state else value for key, value in values.items()}
        )
        function = copier.copy(self._function)
        modules = [copier.copy(module) for module in self._modules]
        children = {id(child) for module in modules for child in module.children()}
        for module in modules:
            if id(module) not in children:
                with suppress(NotImplementedError):  # an exported module has no modes
                    module.eval()
                if casts:
                    _cast_arguments(module)
        return function

    def with_tensors(self, values: dict[int, torch.Tensor]) -> Any:
        """A copy that shares all of `values`, and whose modules are in the caller's mode."""
        return self._copier(values).copy(self._function)

    def _copier(self, values: dict[int, torch.Tensor]) -> "_Copier":
        tensors = {}
        for key, original in self.tensors.items():
            if isinstance(original, nn.Parameter):
                # A function that enables gradients finds them where it would in the original.
                has_grad = original.requires_grad and not values[key].is_inference()
                tensors[key] = nn.Parameter(values[key].detach(), requires_grad=has_grad)
                vars(tensors[key]).update(vars(original) | vars(tensors[key]))
            elif values[key] is not original:
                tensors[key] = values[key].detach()  # type: ignore[assignment]
        changed = self._with_holders([*self._owned, *tensors, *map(id, self._compiled)])
        # A hook must write to the same globals as the copy of the function that reads them.
        scopes = {id(each.__globals__) for each, _ in self._found if _needs_scope(each, changed)}
        hooks = [
            id(each)
            for each, _ in reachable(self._hooks)
            if isinstance(each, FunctionType) and id(each.__globals__) in scopes
        ]
        changed = self._with_holders([*changed, *hooks])
        return _Copier(changed, tensors, set(hooks), new_code=self.is_compiled)

    def _with_holders(self, changed: list[int]) -> set[int]:
        known = set(changed)
        for key in changed:
            fresh = [holder for holder in self._holders[key] if holder not in known]
            known.update(fresh)
            changed += fresh
        return known


def _hooks_of(module: nn.Module) -> list[Any]:
    tables = [each for each in hook_tables(module).values() if isinstance(each, dict)]
    return [each for table in tables for each in table.values()]


def _needs_scope(each: Any, changed: set[int]) -> bool:
    """Whether it is a function that names a global which is copied."""
    named = globals_of(each).values() if isinstance(each, FunctionType) else ()
    return any(id(value) in changed for value in named)


def _cast_arguments(module: nn.Module) -> None:
    dtypes = {each.dtype for each in module.parameters() if each.is_floating_point()}
    if len(dtypes) == 1:
        hook = partial(_as_dtype, dtypes.pop())
        nn.Module.register_forward_pre_hook(module, hook, prepend=True, with_kwargs=True)


def _as_dtype(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    def cast(each: Any) -> Any:
        is_float = isinstance(each, torch.Tensor) and each.is_floating_point()
        return each.to(dtype) if is_float else each

    return tuple(map(cast, args)), {key: cast(each) for key, each in kwargs.items()}


def _writes_parameters(module: nn.Module) -> bool:
    """An embedding renormalises its rows, and an adapter may merge its weights in `eval()`."""
    own_modes = type(module).train is not nn.Module.train or type(module).eval is not nn.Module.eval
    return own_modes or vars(module).get("max_norm") is not None


class _Copier:
    """Copies the objects in `changed`, and shares the rest."""

    def __init__(
        self, changed: set[int], tensors: dict[int, Any], hooks: set[int], *, new_code: bool
    ) -> None:
        self._changed = changed
        self._hooks = hooks
        self._new_code = new_code
        self._scopes: dict[int, dict[str, Any]] = {}
        self._copies: dict[int, Any] = dict(tensors)

    def copy(self, each: Any) -> Any:
        if id(each) not in self._copies:
            if id(each) not in self._changed:
                return each
            self._copies[id(each)] = self._rebuilt(each)
        return self._copies[id(each)]

    def _rebuilt(self, each: Any) -> Any:
        if isinstance(each, torch.jit.ScriptModule):
            return self._script(each)
        if isinstance(each, nn.Module) and (inner := uncompiled_module(each)) is not each:
            wrapper = compiled_alike(each, self.copy(inner))
            vars(wrapper).update(self._values(hook_tables(each)))
            return wrapper
        if compilation := compilation_of(each):
            return Compiled(compilation[0], self.copy(compilation[1]))
        if isinstance(each, tuple | set):
            return getattr(type(each), "_make", type(each))(map(self.copy, list(each)))
        if isinstance(each, partial):
            return partial(
                self.copy(each.func), *map(self.copy, each.args), **self._values(each.keywords)
            )
        if isinstance(each, MethodType):
            owner = each.__self__
            owner = self._object(owner) if is_users_object(owner) else self.copy(owner)
            return MethodType(self.copy(each.__func__), owner)
        if isinstance(each, FunctionType):
            return self._function(each)
        # What may lead back to itself is registered before it is filled.
        new: Any
        if isinstance(each, CellType):
            new = self._copies[id(each)] = CellType()
            new.cell_contents = self.copy(each.cell_contents)
        elif isinstance(each, list):
            new = self._copies[id(each)] = copy.copy(each)
            new[:] = map(self.copy, each)
        elif isinstance(each, dict):
            new = self._copies[id(each)] = copy.copy(each)
            for key, value in self._values(each).items():
                if value is not each[key]:  # some dicts refuse to be written to
                    new[key] = value
        else:
            new = self._object(each)
        return new

    def _values(self, mapping: dict[Any, Any]) -> dict[Any, Any]:
        return {key: self.copy(value) for key, value in list(mapping.items())}

    def _object(self, each: Any) -> Any:
        if id(each) not in self._copies:
            new = self._copies[id(each)] = object.__new__(type(each))
            vars(new).update(self._values(vars(each)))
            keep_compiled_call(new)
        return self._copies[id(each)]

    def _function(self, function: FunctionType) -> FunctionType:
        scope, named, code = function.__globals__, globals_of(function), function.__code__
        if id(function) in self._hooks or _needs_scope(function, self._changed):
            if id(scope) not in self._scopes:
                # With a name, Dynamo would take these globals for those of the Python module.
                self._scopes[id(scope)] = {k: v for k, v in scope.items() if k != "__name__"}
            scope = self._scopes[id(scope)]
            # Dynamo keeps a graph with the code, and what the graph calls with the globals.
            code = code.replace() if self._new_code else code
        cells = tuple(map(self.copy, function.__closure__ or ()))
        new = FunctionType(code, scope, function.__name__, None, cells)
        self._copies[id(function)] = new
        new.__defaults__ = tuple(map(self.copy, function.__defaults__ or ())) or None
        new.__kwdefaults__ = self._values(function.__kwdefaults__ or {}) or None
        if scope is not function.__globals__:
            scope.update(self._values(named))
        return new

    def _script(self, module: torch.jit.ScriptModule) -> torch.jit.ScriptModule:
        new = copy.deepcopy(module)
        for theirs, ours in zip(module.modules(), new.modules(), strict=True):
            own = [*theirs.named_parameters(recurse=False), *theirs.named_buffers(recurse=False)]
            for name, tensor in own:
                setattr(ours, name, self.copy(tensor))
        return new
