"""Which modules are alive, what they are called, and the state that they and their optimizers hold.

It keeps no reference to a tensor, and only weak ones to modules, so the job frees its memory on time.
"""

import gc
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from ._hook import Role
from ._shards import describe_sharding
from ._trace import Trace

_WRAPPED_AS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod", "_forward_module")
_WRAPPERS_OF_MODULE = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")


@dataclass
class Model:
    """A module that no other holds."""

    owner: str
    members: list[tuple[weakref.ref[Module], str]] = field(default_factory=list)
    last_called: int = -1


@dataclass
class Member:
    module: weakref.ref[Module]
    name: int
    class_name: int
    model: Model


# By the tensor's id: its name, its model and itself.
_Named = dict[int, tuple[str, Model, torch.Tensor]]
# The name, the owner and the tensor of each of an optimizer's parameters.
_Trained = list[tuple[str, int, Any]]


def _children(module: Module) -> list[tuple[str, Module]]:
    children = list(vars(module).get("_modules", {}).items())
    return [(key, child) for key, child in children if isinstance(child, Module)]


def _is_wrapped(parent: Module, key: str) -> bool:
    return key in _WRAPPED_AS or (
        key == "module" and any(c.__name__ in _WRAPPERS_OF_MODULE for c in type(parent).__mro__)
    )


def walk(module: Module, name: str, seen: set[int]) -> Iterator[tuple[Module, str]]:
    """Names are those of the unwrapped model, so that a run under DDP pairs with one that is not."""
    if id(module) not in seen:
        seen.add(id(module))
        yield module, name
        for key, child in _children(module):
            yield from walk(child, name if _is_wrapped(module, key) else f"{name}.{key}" if name else key, seen)


def _class_name(module: Module) -> str:
    """FSDP2 and parametrizations swap in a subclass that they make on the spot."""
    kind = type(module)
    while len(kind.__bases__) == 2 and kind.__name__ == f"FSDP{kind.__bases__[1].__name__}":
        kind = kind.__bases__[1]
    return kind.__name__.removeprefix("Parametrized")


class Models:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._alive: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._members: dict[int, Member] = {}
        self._models: list[Model] = []
        self._is_stale = True
        self._started: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def notice(self, module: Module) -> None:
        """The module is new, or has a new part."""
        self._alive[id(module)] = module
        self._is_stale = True

    def notice_owner(self, module: Module) -> None:
        """It has a parameter or a buffer. Some modules set one anew in every call, which renames nothing."""
        if id(module) not in self._alive:
            self.notice(module)

    def _modules(self) -> list[Module]:
        """From a copy, since other threads may be making modules."""
        return [module for reference in self._alive.valuerefs() if (module := reference()) is not None]

    def notice_existing(self) -> None:
        for candidate in gc.get_objects():
            if issubclass(type(candidate), Module):
                self.notice(candidate)

    def member(self, module: Module) -> Member | None:
        """None for a module that holds nothing and belongs to nothing, such as a loss."""
        known = self._members.get(id(module))
        if known is None or known.module() is not module:
            if not self._is_stale:
                return None
            self._refresh()
            known = self._members.get(id(module))
        return known

    def _refresh(self) -> None:
        self._is_stale = False
        alive = self._modules()
        held = {id(child) for module in alive for _, child in _children(module)}
        trees = [list(walk(module, "", set())) for module in alive if id(module) not in held]
        members: dict[int, Member] = {}
        models = []
        # A slice of a Sequential holds the model's modules too, and must not rename them.
        for tree in sorted(trees, key=len, reverse=True):
            model = Model(_class_name([module for module, name in tree if not name][-1]))
            for module, name in tree:
                if id(module) in members:
                    continue
                reference = weakref.ref(module)
                ids = self._trace.id_of(name), self._trace.id_of(_class_name(module))
                members[id(module)] = Member(reference, *ids, model)
                model.members.append((reference, f"{name}." if name else ""))
                if (before := self._members.get(id(module))) and before.module() is module:
                    model.last_called = max(model.last_called, before.model.last_called)
            models.append(model)
        self._members, self._models = members, models

    def _named(self, kind: str) -> _Named:
        if self._is_stale:
            self._refresh()
        named: _Named = {}
        for model in self._models:
            for reference, prefix in model.members:
                if (module := reference()) is not None and (table := module.__dict__.get(kind)):
                    for key, tensor in list(table.items()):
                        if tensor is not None and id(tensor) not in named:
                            named[id(tensor)] = prefix + key, model, tensor
        return named

    def _trained(self, optimizer: Any, named: _Named) -> _Trained:
        trained = []
        for number, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                known = named.get(id(parameter))
                name = known[0] if known else f"param_groups[{number}][{index}]"
                trained.append((name, self._trace.id_of(known[1].owner if known else "optimizer"), parameter))
        return trained

    def _mark_state(self, role: Role, optimizer: Any, trained: _Trained) -> None:
        for name, owner, parameter in trained:
            state = optimizer.state.get(parameter)
            for key, value in state.items() if isinstance(state, dict) else ():
                self._trace.mark_all(role, f"{name}.{key}", value, owner)

    def _note_sharding(self, named: _Named, trained: _Trained) -> None:
        """Only of the models that are trained: another of the same class would overwrite their facts."""
        owners = {id(named[id(parameter)][1]) for _, _, parameter in trained if id(parameter) in named}
        reducers: dict[int, str] = {}
        for module in self._modules():
            if isinstance(module, torch.nn.parallel.DistributedDataParallel) and "reducer" in vars(module):
                ignored = module.parameters_to_ignore
                reduced = (p for name, p in module.module.named_parameters() if p.requires_grad and name not in ignored)
                reducers.update(dict.fromkeys(map(id, reduced), f"ddp_group={module.process_group.group_name}"))
        with self._trace.muted():
            for key, (name, model, parameter) in named.items():
                words = describe_sharding(parameter) + ([reducers[key]] if key in reducers else [])
                if words and id(model) in owners:
                    self._trace.fact(f"sharding.{model.owner}.{name}", " ".join(words))

    def before_step(self, optimizer: Any) -> None:
        named = self._named("_parameters")
        trained = self._trained(optimizer, named)
        if self._started.get(id(optimizer)) is not optimizer:
            self._started[id(optimizer)] = optimizer
            self._note_sharding(named, trained)
            for name, owner, parameter in trained:
                self._trace.mark(Role.INITIAL_PARAMETER, name, owner, parameter)
            self._mark_state(Role.INITIAL_OPTIMIZER_STATE, optimizer, trained)
        for number, group in enumerate(optimizer.param_groups):
            self._trace.hyperparameters(f"param_groups[{number}]", group)
        for name, owner, parameter in trained:
            if (parameter.is_leaf or parameter.retains_grad) and parameter.grad is not None:
                self._trace.mark(Role.GRADIENT, name, owner, parameter.grad)

    def after_step(self, optimizer: Any, called_since: int, follows_a_step: bool) -> None:
        """Marks the optimizer's tensors, and the models that were called since the given step.

        Another model counts only where training updates it, as it does an average of the weights. Otherwise it is a
        leftover, which the garbage collector may have taken in one run and not in the other.
        """
        named = self._named("_parameters")
        if optimizer is not None:
            trained = self._trained(optimizer, named)
            for name, owner, parameter in trained:
                self._trace.mark(Role.PARAMETER, name, owner, parameter)
                named.pop(id(parameter), None)
            self._mark_state(Role.OPTIMIZER_STATE, optimizer, trained)
        for role, tensors in ((Role.PARAMETER, named), (Role.BUFFER, self._named("_buffers"))):
            for name, model, tensor in tensors.values():
                is_idle = model.last_called < called_since
                if follows_a_step or not is_idle:
                    self._trace.mark(role, name, self._trace.id_of(model.owner), tensor, is_idle)
