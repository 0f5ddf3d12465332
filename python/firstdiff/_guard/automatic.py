"""The guard of `firstdiff guard`, which finds the job's optimizers and models for itself.

A check is a collective, so it may follow only an optimizer that every rank steps. One rank alone may train a probe
first. So an optimizer defines the training step only if the ranks are seen to share it: by its parameters, by
communication since its backward pass began, or by all ranks coming to a step of the optimizer that one line made.
"""

import contextlib
import gc
import hashlib
import os
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from .._adapters import class_name, ddp, is_hidden_shard
from .._adapters.dtensor import is_dtensor
from .._patching import Function, replace
from . import listeners
from .agreement import group_by
from .channel import job_store, meet
from .guard import Guard
from .messages import Reporter
from .param_table import ParamEntry, list_parameters, live_modules, models_holding, remember_module, trained_by
from .save_check import PATIENCE_S
from .settings import Settings


class _TerminalReporter(Reporter):
    """It prints, since the job may have turned Python's warnings off."""

    overrides = ("--sharded PATTERN", "--replicated PATTERN")

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def _print(self, text: str, is_shared: bool) -> None:
        # The command looks for this file to learn whether any guard was active.
        with contextlib.suppress(OSError):
            Path(self._folder, "spoke").touch()
        if not is_shared or dist.get_rank() == 0:
            with contextlib.suppress(OSError, ValueError):
                print(f"firstdiff: {text}", file=sys.stderr, flush=True)

    def announce(self, plan: str) -> None:
        self._print(plan, is_shared=True)

    def warn(self, message: str, is_shared: bool = True) -> None:
        self._print(f"warning: {message}", is_shared)


class AutomaticGuard(Guard):
    """The first shared optimizers to step define a training step. Later ones are checked too, on any ranks."""

    def __init__(self, settings: Settings, folder: str) -> None:
        super().__init__(settings, _TerminalReporter(folder))
        # Each with a hash of the stack that made it.
        self._made: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        # How many steps each has taken, while the ranks are not seen to share it.
        self._lone_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._meetings: Counter[str] = Counter()
        self._collectives_before_backward: int | None = None
        # The modules that were called while no optimizer defined the step, in that order.
        self._called: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._is_before_training = True
        self._untrained: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._models: list[weakref.ref[Module]] = []
        self._searched_for: set[int] = set()
        self._is_shared: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._last_other_optimizer: int | None = None
        replace(self._watch_making, "__init__", torch.optim.Optimizer)
        replace(self._watch_calls, "_call_impl", Module)
        torch.nn.modules.module.register_module_module_registration_hook(remember_module)
        torch.nn.modules.module.register_module_parameter_registration_hook(remember_module)
        listeners.add(self)

    def _watch_making(self, make: Function) -> Function:
        def making(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            make(optimizer, *args, **kwargs)
            with contextlib.suppress(TypeError):
                stack = [(Path(frame.f_code.co_filename).name, line) for frame, line in traceback.walk_stack(None)]
                self._made[optimizer] = hashlib.sha256(repr(stack).encode()).hexdigest()
                self._is_before_training = True

        return making

    def _watch_calls(self, call: Function) -> Function:
        def calling(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and self._is_before_training:
                self._called[id(module)] = module
            return call(module, *args, **kwargs)

        return calling

    def _find_untrained(self) -> None:
        """Models that the first step has called and no optimizer holds, such as a teacher.

        Each is named by its class and its place among those of its class. So where some ranks have more of them than
        others, none is taken for another.
        """
        trained = {id(parameter) for optimizer in self._made for parameter in trained_by(optimizer)}
        called = [each for module in list(self._called.values()) for each in module.parameters(recurse=False)]
        models = models_holding([each for each in called if id(each) not in trained], live_modules())
        models = [model for model in models if trained.isdisjoint(map(id, model.parameters()))]
        self._untrained.clear()
        for same in group_by(models, class_name):
            for number, model in enumerate(same):
                place = f" {number + 1}/{len(same)}" if len(same) > 1 else ""
                self._untrained[f"untrained {class_name(model)}{place}"] = model

    def param_table(self) -> list[ParamEntry]:
        return list_parameters(
            self.models(), list(self.optimizers), self._holders, dict(self._untrained), self._masters
        )

    def before_backward(self) -> None:
        super().before_backward()
        if not self.step_optimizers or self._last_other_optimizer is not None:
            self._collectives_before_backward = _count_collectives()

    def _has_communicated(self) -> bool:
        before = self._collectives_before_backward
        return before is not None and before != _count_collectives()

    def _is_shared_from_now(self, optimizer: Any) -> bool:
        """For one that would be the first to define the step. It waits for the other ranks only briefly."""
        if optimizer in self.optimizers or listeners.stage_peers or self._has_communicated():
            return True
        steps = self._lone_steps.get(optimizer, 0)
        # It tries at steps 0, 1, 2, 4 and so on.
        if steps & (steps - 1):
            return False
        modules, own = live_modules(), set(map(id, trained_by(optimizer)))
        trainable, wrapped = _trainable_parameters(modules), ddp.wrappers_by_parameter(modules)
        shared = {id(each) for each in trainable if id(each) in wrapped or is_dtensor(each) or is_hidden_shard(each)}
        if shared:
            in_shared_models = (
                parameter
                for model in models_holding([each for each in trainable if id(each) in shared], modules)
                for parameter in model.parameters()
            )
            # An optimizer of master weights holds no module's parameter.
            return own.isdisjoint(map(id, trainable)) or not own.isdisjoint(map(id, in_shared_models))
        return self._meet_at_step(self._made.get(optimizer, ""), steps)

    def _meet_at_step(self, origin: str, steps: int) -> bool:
        store, ranks = job_store(), dist.get_world_size()
        self._meetings[origin] += not steps
        key = f"firstdiff/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{origin}/{self._meetings[origin]}"
        is_on_all_ranks = store.add(key, int(not steps)) == ranks
        return meet(store, f"{key}/{steps}", ranks, PATIENCE_S if is_on_all_ranks or not steps else 0)

    def follows(self, optimizer: Any) -> bool:
        return type(optimizer).__hash__ is not None

    def models(self) -> Sequence[Module | None]:
        """A model that has been freed is None, so that the others keep their numbers."""
        trained = [parameter for optimizer in self.optimizers for parameter in trained_by(optimizer)]
        if not self._searched_for.issuperset(map(id, trained)):
            modules = live_modules()
            # An optimizer of master weights holds none of the model's own.
            found = models_holding(trained, modules) or models_holding(_trainable_parameters(modules), modules)
            self._models += [weakref.ref(model) for model in found if all(ref() is not model for ref in self._models)]
        self._searched_for = set(map(id, trained))
        return [reference() for reference in self._models]

    def _partners(self, optimizer: Any) -> list[Any]:
        """The optimizers that are about to step with it: they have gradients, for other parameters."""
        own = set(map(id, trained_by(optimizer)))
        shared = (other for other in self._made if other not in self._lone_steps)
        others = [other for other in shared if own.isdisjoint(map(id, trained_by(other)))]
        return [other for other in others if any(parameter.grad is not None for parameter in trained_by(other))]

    def before_step(self, optimizer: Any) -> None:
        if optimizer not in self.optimizers and optimizer not in self._lone_steps:
            # So that all ranks find the same optimizers alive.
            gc.collect()
        if not self.step_optimizers:
            is_shared = False
            with self.catching_failures():
                is_shared = self._is_shared_from_now(optimizer)
            if not is_shared:
                self._lone_steps[optimizer] = self._lone_steps.get(optimizer, 0) + 1
                return
            self.steps += self._lone_steps.pop(optimizer, 0)
        if optimizer not in self.optimizers:
            self._searched_for.clear()
        if not self.step_optimizers:
            self.step_optimizers.add(optimizer)
            with self.catching_failures():
                self.step_optimizers.update(self._partners(optimizer))
            if optimizer not in self.optimizers:
                self.optimizers.clear()
                self._models.clear()
                self.reset()
                with self.catching_failures():
                    self._find_untrained()
        super().before_step(optimizer)

    def _is_on_every_rank(self, optimizer: Any) -> bool:
        if optimizer not in self._is_shared:
            self._is_shared[optimizer] = False
            with self.catching_failures():
                trained, modules = trained_by(optimizer), live_modules()
                stepped_models = models_holding(
                    [parameter for member in self.step_optimizers for parameter in trained_by(member)], modules
                )
                known = {
                    *ddp.wrappers_by_parameter(modules),
                    *(id(parameter) for model in stepped_models for parameter in model.parameters()),
                }
                self._is_shared[optimizer] = any(id(each) in known or is_dtensor(each) for each in trained)
        return self._is_shared[optimizer]

    def after_step(self, optimizer: Any) -> None:
        if optimizer not in self.optimizers and (self.step_optimizers or optimizer not in self._lone_steps):
            # A GradScaler has skipped its first step.
            self.before_step(optimizer)
        self._is_before_training = not self.step_optimizers
        self._called.clear()
        has_communicated, self._collectives_before_backward = self._has_communicated(), None
        if optimizer not in self.optimizers:
            return
        if optimizer not in self.step_optimizers:
            is_repeat, self._last_other_optimizer = self._last_other_optimizer == id(optimizer), id(optimizer)
            if not (is_repeat and (has_communicated or self._is_on_every_rank(optimizer))):
                return
            # Training has moved on to this one.
            self.step_optimizers.clear()
        self._last_other_optimizer = None
        super().after_step(optimizer)


def _count_collectives() -> int:
    total = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(RuntimeError):
            total += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return total


def _trainable_parameters(modules: Sequence[Module]) -> list[Any]:
    own = (parameter for module in modules for parameter in vars(module).get("_parameters", {}).values())
    return [parameter for parameter in own if parameter is not None and parameter.requires_grad]
