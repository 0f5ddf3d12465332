"""One recording in this process: its steps, and how it ends."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

import torch
from torch.nn import Module

from . import _facts, _hook
from ._library import PACKAGE, Message
from ._models import Models
from ._problems import report_problem, warn
from ._report import Error
from ._trace import Trace

_Arguments = ParamSpec("_Arguments")


@dataclass(frozen=True)
class Plan:
    folder: str
    first_step: int = 0
    end_step: int | None = None
    is_light: bool = False
    last: int = 0  # how many steps are kept in full; 0 for all
    pinned: str = ""


# The open session, and the same one while its steps are among those asked for, and while their ops are too.
current: Session | None = None
listening: Session | None = None
following: Session | None = None


def forget() -> None:
    global current, listening, following
    current = listening = following = None


class Session:
    def __init__(self, plan: Plan, joins_late: bool) -> None:
        global current
        self.plan = plan
        self.hook = _hook.load()
        message = Message()
        paths = os.fsencode(plan.folder), os.fsencode(PACKAGE / "_")
        if self.hook.open(*paths, plan.is_light, plan.last, ctypes.byref(message)):
            raise Error(str(message))
        self.trace = Trace(self.hook)
        self.models = Models(self.trace, plan.is_light)
        self.steps = 0
        self.has_optimizer = False
        self._has_begun = False
        self._has_told_of_losses = False
        self._loaders: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._loader_numbers = itertools.count(1)
        current = self
        self.safely(self._start, joins_late)

    def _start(self, joins_late: bool) -> None:
        _facts.note_start(self.trace)
        _facts.note_ranks(self.trace)
        if self.plan.pinned:
            self.trace.fact("setting.pinned", self.plan.pinned)
        if joins_late:
            self.models.notice_existing()
        if joins_late or self.plan.first_step:
            self.trace.fact("record.joined_late", 1)
        # A forked child has its parent's callbacks.
        self.hook.listen(False, False)
        self._follow_plan()

    def safely(self, work: Callable[_Arguments, object], *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        """A failure of ours ends the recording, and never the job."""
        try:
            # The job's subclasses and modes must not see us look at its tensors.
            with torch._C.DisableTorchFunction():
                work(*args, **kwargs)
        except Exception as error:
            self._stumble(error)

    def _stumble(self, error: Exception) -> None:
        self._give_up(f"{type(error).__name__}: {error}; please report this as a bug in firstdiff")

    def _give_up(self, reason: str) -> None:
        if self._forget():
            self.hook.fail(_hook.encode(reason))
            self.hook.close(False, True, None)
            report_problem(self.plan.folder, f"recording stopped at step {self.steps}, and the job goes on: {reason}")

    def _forget(self) -> bool:
        if current is not self:
            return False
        forget()
        return True

    def _follow_plan(self) -> None:
        global listening, following
        if self.steps == self.plan.end_step:
            self.trace.fact("record.reached_end", 1)
            listening = following = None
            self.close(finished=True)
        elif self.steps == self.plan.first_step:
            listening = self
            following = None if self.plan.is_light else self
            self.hook.listen(True, self.plan.is_light)

    def enter_module(self, module: Module) -> int:
        """Returns what fd_hook_enter_module does."""
        try:
            member = self.models.member(module)
        except Exception as error:
            self._stumble(error)
            return 0
        if member is None:
            return int(self.hook.enter_module(0, self.trace.id_of(type(module).__name__)))
        member.model.last_called = self.steps
        return int(self.hook.enter_module(member.name, member.class_name))

    def loader_number(self, loader: Any) -> int:
        """Iterators are numbered too, with their loader's number."""
        with contextlib.suppress(TypeError):
            return self._loaders.setdefault(loader, self._loaders.get(loader) or next(self._loader_numbers))
        return 0

    def adopt_iterator(self, iterator: Any, number: int) -> None:
        with contextlib.suppress(TypeError):
            self._loaders[iterator] = number

    def begin_training(self) -> None:
        """Launchers and workers have sessions too, and never get here."""
        if not self._has_begun:
            self._has_begun = True
            _facts.note_settings(self.trace)
            if self.plan.pinned and os.environ.get("RANK", "0") == "0":
                print(f"firstdiff: --deterministic {self.plan.pinned}", file=sys.stderr, flush=True)

    def end_step(self, optimizer: Any) -> None:
        self.begin_training()
        if listening is self:
            self.models.after_step(optimizer, self.steps, self.steps > self.plan.first_step)
            if self.steps == self.plan.first_step:
                _facts.note_surroundings(self.trace)
            _facts.note_settings(self.trace)
        message = Message()
        if self.hook.step(ctypes.byref(message)):
            self._give_up(str(message))
        elif current is self:
            self._tell_of_losses()
            self.steps += 1
            self._follow_plan()

    def _tell_of_losses(self) -> None:
        why = Message()
        if not self._has_told_of_losses and (lost := self.hook.lost(ctypes.byref(why))):
            self._has_told_of_losses = True
            warn(f"{lost} tensors on a GPU have no fingerprint by step {self.steps}, and recording goes on: {why}")

    def _note_end(self, finished: bool) -> None:
        if listening is self and finished:
            self.models.after_step(None, 0, self.steps > self.plan.first_step)
        self._tell_of_losses()
        _facts.note_surroundings(self.trace)
        _facts.note_settings(self.trace)
        _facts.note_notebook_cells(self.trace)

    def close(self, finished: bool) -> None:
        if current is self:
            self.safely(self._note_end, finished)
        message = Message()
        if self._forget() and self.hook.close(finished, True, ctypes.byref(message)):
            report_problem(self.plan.folder, f"recording stopped at step {self.steps}: {message}")

    def discard(self) -> None:
        if self._forget():
            self.hook.close(False, False, None)
