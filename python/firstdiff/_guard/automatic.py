"""The guard of `firstdiff guard`, which finds the job's optimizers and models for itself."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from .._adapters import ddp
from .._adapters.dtensor import is_dtensor
from .._patching import Function, replace
from . import listeners
from .guard import Guard
from .messages import Reporter
from .param_table import live_modules, models_holding, remember_module, trained_by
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
    """The first optimizers to step define a training step. Any other is checked too, but may step on one rank only."""

    def __init__(self, settings: Settings, folder: str) -> None:
        super().__init__(settings, _TerminalReporter(folder))
        self._made: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._models: list[weakref.ref[Module]] = []
        self._searched_for: set[int] = set()
        self._is_shared: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._last_other_optimizer: int | None = None
        replace(self._watch_making, "__init__", torch.optim.Optimizer)
        torch.nn.modules.module.register_module_module_registration_hook(remember_module)
        torch.nn.modules.module.register_module_parameter_registration_hook(remember_module)
        listeners.add(self)

    def _watch_making(self, make: Function) -> Function:
        def making(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            make(optimizer, *args, **kwargs)
            with contextlib.suppress(TypeError):
                self._made[optimizer] = None

        return making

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
        others = [other for other in self._made if own.isdisjoint(map(id, trained_by(other)))]
        return [other for other in others if any(parameter.grad is not None for parameter in trained_by(other))]

    def before_step(self, optimizer: Any) -> None:
        if optimizer not in self.optimizers:
            # So that all ranks find the same optimizers alive.
            gc.collect()
            self._searched_for.clear()
        if not self.step_optimizers:
            self.step_optimizers.add(optimizer)
            with self.catching_failures():
                listeners.watch_checkpoints()
                self.step_optimizers.update(self._partners(optimizer))
            if optimizer not in self.optimizers:
                self.optimizers.clear()
                self._models.clear()
                self.reset()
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
        if optimizer not in self.optimizers:
            # A GradScaler has skipped its first step.
            self.before_step(optimizer)
        if optimizer not in self.step_optimizers:
            is_repeat, self._last_other_optimizer = self._last_other_optimizer == id(optimizer), id(optimizer)
            if not (is_repeat and self._is_on_every_rank(optimizer)):
                return
            # Training has moved on to this one.
            self.step_optimizers.clear()
        self._last_other_optimizer = None
        super().after_step(optimizer)


def _trainable_parameters(modules: Sequence[Module]) -> list[Any]:
    own = (parameter for module in modules for parameter in vars(module).get("_parameters", {}).values())
    return [parameter for parameter in own if parameter is not None and parameter.requires_grad]
