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

from .._patching import Function, replace
from .._shards import is_dtensor
from . import events
from .guard import Guard
from .inventory import ddp_wrappers, live_modules, models_holding, notice_module, trained_by
from .settings import Settings, Voice


class _Terminal(Voice):
    """It prints, since the job may have turned Python's warnings off."""

    overrides = ("--sharded PATTERN", "--replicated PATTERN")

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def _say(self, text: str, is_shared: bool) -> None:
        # The command looks for this file to learn whether any guard came to life.
        with contextlib.suppress(OSError):
            Path(self._folder, "spoke").touch()
        if not is_shared or dist.get_rank() == 0:
            with contextlib.suppress(OSError, ValueError):
                print(f"firstdiff: {text}", file=sys.stderr, flush=True)

    def announce(self, plan: str) -> None:
        self._say(plan, is_shared=True)

    def warn(self, message: str, is_shared: bool = True) -> None:
        self._say(f"warning: {message}", is_shared)


class AutomaticGuard(Guard):
    """The first optimizers to step set the pace. Any other is checked too, but may step on one rank alone."""

    def __init__(self, settings: Settings, folder: str) -> None:
        super().__init__(settings, _Terminal(folder))
        self._made: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._models: list[weakref.ref[Module]] = []
        self._searched_for: set[int] = set()
        self._is_shared: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._last_outsider: int | None = None
        replace(self._watch_making, "__init__", torch.optim.Optimizer)
        torch.nn.modules.module.register_module_module_registration_hook(notice_module)
        torch.nn.modules.module.register_module_parameter_registration_hook(notice_module)
        events.add(self)

    def _watch_making(self, make: Function) -> Function:
        def making(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            make(optimizer, *args, **kwargs)
            with contextlib.suppress(TypeError):
                self._made[optimizer] = None

        return making

    def follows(self, optimizer: Any) -> bool:
        return type(optimizer).__hash__ is not None

    def models(self) -> Sequence[Module | None]:
        """One that has been freed leaves its place empty."""
        trained = [parameter for optimizer in self.optimizers for parameter in trained_by(optimizer)]
        if not self._searched_for.issuperset(map(id, trained)):
            modules = live_modules()
            # An optimizer of master weights holds none of the model's own.
            found = models_holding(trained, modules) or models_holding(_learning(modules), modules)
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
        if not self.crew:
            self.crew.add(optimizer)
            with self.carefully():
                events.watch_checkpoints()
                self.crew.update(self._partners(optimizer))
            if optimizer not in self.optimizers:
                self.optimizers.clear()
                self._models.clear()
                self.start_afresh()
        super().before_step(optimizer)

    def _is_on_every_rank(self, optimizer: Any) -> bool:
        if optimizer not in self._is_shared:
            self._is_shared[optimizer] = False
            with self.carefully():
                trained, modules = trained_by(optimizer), live_modules()
                paced = models_holding([parameter for member in self.crew for parameter in trained_by(member)], modules)
                known = {
                    *ddp_wrappers(modules),
                    *(id(parameter) for model in paced for parameter in model.parameters()),
                }
                self._is_shared[optimizer] = any(id(each) in known or is_dtensor(each) for each in trained)
        return self._is_shared[optimizer]

    def after_step(self, optimizer: Any) -> None:
        if optimizer not in self.optimizers:
            # A GradScaler has skipped its first step.
            self.before_step(optimizer)
        if optimizer not in self.crew:
            is_repeat, self._last_outsider = self._last_outsider == id(optimizer), id(optimizer)
            if not (is_repeat and self._is_on_every_rank(optimizer)):
                return
            # Training has moved on to this one.
            self.crew.clear()
        self._last_outsider = None
        super().after_step(optimizer)


def _learning(modules: Sequence[Module]) -> list[Any]:
    own = (parameter for module in modules for parameter in vars(module).get("_parameters", {}).values())
    return [parameter for parameter in own if parameter is not None and parameter.requires_grad]
