"""The recording session of this process: which steps it records, and how it ends.

There is at most one. Every call into it from the job goes through `safely`, so a bug of ours ends the recording and not
the job. Under `firstdiff record` it lasts until the process exits. A forked child drops its parent's session, and opens
its own only if it turns out to train.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import dataclasses
import gc
import itertools
import multiprocessing.util
import os
import posix
import signal
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any, ParamSpec

import torch
from torch.nn import Module

from .._library import PACKAGE, Message, report_problem, warn
from .._patching import Function, replace
from .._report import Error
from . import bindings, facts
from .models import Models
from .results import Results
from .steps import Updates
from .trace import Trace

_Arguments = ParamSpec("_Arguments")


@dataclass(frozen=True)
class Options:
    folder: str
    first_step: int = 0
    end_step: int | None = None
    is_light: bool = False
    last: int = 0  # how many steps are kept in full; 0 for all
    full_ranks: tuple[range, ...] = ()  # if there are any, `is_light` follows from the rank
    pinned: str = ""  # what --deterministic has set

    def for_rank(self, rank: int | None) -> Options:
        """A process that does not know its rank yet is recorded in full."""
        is_light = rank is not None and not any(rank in ranks for ranks in self.full_ranks)
        return dataclasses.replace(self, is_light=is_light) if self.full_ranks else self


def _known_rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else None


# The open session, if any. The next two are the same session, or None: one test of a global keeps the patches cheap.
current: Session | None = None
# While its step is one of those that were asked for.
recording: Session | None = None
# While, besides, single ops are recorded, which at the light level they are not.
recording_ops: Session | None = None
# In a forked child: the parent's options, until the child turns out to train, or to be a loader's worker.
_inherited_options: Options | None = None
# When this process was forked, in microseconds. Its session may open much later.
_forked_at: int | None = None


def _clear_current() -> None:
    global current, recording, recording_ops
    current = recording = recording_ops = None


def comes_from_signal_handler(error: Exception) -> bool:
    """Python runs a handler wherever the main thread happens to be, and passes it the frame that it interrupts."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    for (interrupted, _), (frame, _) in itertools.pairwise(traceback.walk_tb(error.__traceback__)):
        values = list(frame.f_locals.values())
        values += [part for value in values if type(value) is tuple for part in value]
        if frame.f_code in handlers or any(value is interrupted for value in values):
            return True
    return False


class Session:
    def __init__(self, options: Options, joins_late: bool) -> None:
        global current
        self.options = options = options.for_rank(_known_rank())
        self.hook = bindings.load()
        message = Message()
        paths = os.fsencode(options.folder), os.fsencode(PACKAGE / "_")
        if self.hook.open(*paths, options.is_light, options.last, ctypes.byref(message)):
            raise Error(str(message))
        self.trace = Trace(self.hook)
        self.models = Models(self.trace, options.is_light)
        self.results = Results(self.trace, self.models)
        self.steps = 0
        self.updates = Updates(self)
        self.has_optimizer = False
        self.awaits_gpu = bool(options.first_step and torch.version.cuda)
        self._has_begun = False
        self._has_warned_of_lost_tensors = False
        self._loaders: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._loader_numbers = itertools.count(1)
        current = self
        self.safely(self._start, joins_late)

    def _start(self, joins_late: bool) -> None:
        facts.record_start(self.trace)
        facts.record_ranks(self.trace)
        self.trace.fact("record.step_unit", "update")
        if _forked_at is not None:
            self.trace.fact("process.forked", _forked_at)
        if ranks := self.options.full_ranks:
            spans = (f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in ranks)
            self.trace.fact("record.ranks", ",".join(spans))
        if self.options.pinned:
            self.trace.fact("setting.pinned", self.options.pinned)
        if joins_late:
            self._add_existing()
            self.results.note_existing()
        if joins_late or self.options.first_step:
            self.trace.fact("record.joined_late", 1)
        # A forked child has its parent's callbacks. Changing them takes a lock that the fork may have caught held.
        self.hook.listen(not self.options.first_step, self.options.is_light)
        self._apply_step_range()

    def _add_existing(self) -> None:
        for candidate in gc.get_objects():
            if issubclass(kind := type(candidate), Module):
                self.models.add_module(candidate)
            elif issubclass(kind, torch.optim.Optimizer):
                self.updates.add_optimizer(candidate)

    def safely(self, work: Callable[_Arguments, object], *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        """A failure of ours ends the recording, and never the job. What a signal's handler raises is the job's own."""
        try:
            # The job's subclasses and modes must not see us look at its tensors.
            with torch._C.DisableTorchFunction():
                work(*args, **kwargs)
        except Exception as error:
            self._fail_on_bug(error)

    def _fail_on_bug(self, error: Exception) -> None:
        if comes_from_signal_handler(error):
            raise error
        self._fail(f"{type(error).__name__}: {error}; please report this as a bug in firstdiff")

    def _fail(self, reason: str) -> None:
        if self._detach():
            self.hook.fail(bindings.encode(reason))
            self.hook.close(False, True, None)
            report_problem(
                self.options.folder, f"recording stopped at step {self.steps}, and the job goes on: {reason}"
            )

    def _detach(self) -> bool:
        if current is not self:
            return False
        _clear_current()
        return True

    def _apply_step_range(self) -> None:
        global recording, recording_ops
        if self.steps == self.options.end_step:
            self.trace.fact("record.reached_end", 1)
            recording = recording_ops = None
            self.close(finished=True)
        elif self.steps == self.options.first_step:
            recording = self
            recording_ops = None if self.options.is_light else self
            self.hook.listen(True, self.options.is_light)

    def enter_module(self, module: Module) -> int:
        """Returns twice the scope depth to leave to, plus 1 if the module is a whole model."""
        try:
            member = self.models.member(module)
        except Exception as error:
            self._fail_on_bug(error)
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

    def number_iterator(self, iterator: Any, number: int) -> None:
        with contextlib.suppress(TypeError):
            self._loaders[iterator] = number

    def begin_training(self) -> None:
        """Called at the first model call or step. Launchers and workers have sessions too, but never train."""
        if not self._has_begun:
            self._has_begun = True
            facts.record_settings(self.trace)
            self._warn_of_absent_ranks()
            if self.options.pinned and os.environ.get("RANK", "0") == "0":
                print(f"firstdiff: --deterministic {self.options.pinned}", file=sys.stderr, flush=True)

    def _warn_of_absent_ranks(self) -> None:
        if _known_rank() == 0 and self.options.is_light and self.options.full_ranks:
            size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else None
            if size is not None and all(ranks[0] >= size for ranks in self.options.full_ranks):
                warn(f"--ranks names none of this job's ranks, 0 to {size - 1}, so all are recorded at the light level")

    def is_at_wrong_level(self) -> bool:
        """Whether it has learned its rank only now, and can still begin again."""
        return not (self._has_begun or self.steps) and self.options != self.options.for_rank(_known_rank())

    def mark_call(self, optimizer: Any, has_gradients: bool) -> None:
        if recording is self:
            self.models.before_step(optimizer, self.steps, has_gradients)

    def mark_updated(self, optimizers: list[Any], with_state: bool) -> None:
        if recording is self:
            self.models.mark_updated(optimizers, self.steps, with_state)

    def mark_state(self, optimizers: list[Any], left_out: set[int]) -> None:
        """Once for each step. `left_out` holds the ids of parameters that are still to be updated."""
        self.begin_training()
        if recording is self:
            self.models.after_step(optimizers, self.steps, self.steps > self.options.first_step, left_out)
            if self.steps == self.options.first_step:
                facts.record_environment(self.trace)
            facts.record_settings(self.trace)

    def advance(self) -> None:
        message = Message()
        if self.hook.step(ctypes.byref(message)):
            self._fail(str(message))
        elif current is self:
            self._warn_of_lost_tensors()
            self.steps += 1
            self._apply_step_range()

    def _warn_of_lost_tensors(self) -> None:
        reason = Message()
        if not self._has_warned_of_lost_tensors and (lost := self.hook.lost(ctypes.byref(reason))):
            self._has_warned_of_lost_tensors = True
            warn(f"{lost} tensors on a GPU have no fingerprint by step {self.steps}, and recording goes on: {reason}")

    def _record_end(self, finished: bool) -> None:
        unmarked = self.updates.finish()
        if recording is self and finished:
            self.models.after_step(unmarked, 0, self.steps > self.options.first_step, set())
            self.results.mark_live_modules()
        self._warn_of_lost_tensors()
        facts.record_environment(self.trace)
        facts.record_settings(self.trace)
        facts.record_notebook_cells(self.trace)
        self.trace.fact("process.ended", time.time_ns() // 1000)

    def close(self, finished: bool) -> None:
        if current is self:
            self.safely(self._record_end, finished)
        message = Message()
        if self._detach() and self.hook.close(finished, True, ctypes.byref(message)):
            report_problem(self.options.folder, f"recording stopped at step {self.steps}: {message}")

    def discard(self) -> None:
        if self._detach():
            self.hook.close(False, False, None)


def _close(finished: bool) -> None:
    if current is not None:
        current.close(finished)


def _close_at_exit() -> None:
    _close(finished=getattr(sys, "last_value", None) is None)


def _watch_child(run: Function) -> Function:
    """multiprocessing catches a child's exception, and ends a forked one without running atexit."""

    def running(*args: Any, **kwargs: Any) -> Any:
        status = run(*args, **kwargs)
        _close(finished=not status)
        return status

    return running


def _watch_exit(end_process: Function) -> Function:
    """`os._exit` runs no atexit. With a failing status it may be a watchdog's, which must not wait for anything."""

    def exiting(status: int) -> Any:
        try:
            if status == 0:
                _close(finished=True)
        finally:
            end_process(status)

    return exiting


def _close_running_child() -> None:
    """The same for a child that was already running when it imported torch."""
    error = sys.exc_info()[1]
    _close(finished=error is None or (isinstance(error, SystemExit) and not error.code))


def _after_fork() -> None:
    global _inherited_options, _forked_at
    _forked_at = time.time_ns() // 1000
    if current is not None:
        _inherited_options = current.options
    _clear_current()


def resume_after_fork() -> Session | None:
    """Opens the session of a forked child, once it calls a module or joins a process group."""
    global _inherited_options
    if _inherited_options is None:
        return None
    options, _inherited_options = _inherited_options, None
    try:
        return Session(options, joins_late=True)
    except Error as error:
        report_problem(options.folder, f"a process is not recorded: {error}")
        return None


def after_joining() -> Session | None:
    """The session of a process that has joined a group. Under --ranks it begins again if its level was wrong."""
    global _inherited_options
    if current is not None and current.is_at_wrong_level():
        _inherited_options = current.options
        current.discard()
    return current or resume_after_fork()


def discard_in_worker() -> None:
    """This process is a loader's worker. Its batches are recorded where they arrive."""
    global _inherited_options
    _inherited_options = None
    if current is not None:
        current.discard()


def watch_process() -> None:
    atexit.register(_close_at_exit)
    replace(_watch_exit, "_exit", os, posix)
    os.register_at_fork(after_in_child=_after_fork)
    replace(_watch_child, "_bootstrap", BaseProcess)
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _close_running_child, exitpriority=0)
