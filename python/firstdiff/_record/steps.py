"""Decides where steps end. A step is one update, however many calls of optimizers' `step` it takes.

The ops that follow an update belong to the next step, so each call decides as it returns whether the update is whole.
It is, unless another optimizer has got gradients and has not stepped:

    backward   body.step()   head.step()   load a batch   model(x) ...
               waits         ends step 0   step 1

If that optimizer never comes, the step ends at the next batch, backward pass, or model call that begins a step. A model
call may also be logging between the two optimizers, so it counts only if steps have begun at its place before, or if
the awaited gradients are gone. Calls inside a backward pass are judged together when it ends. State is marked as the
calls return, so a wait does not change it.

Two kinds of call follow no new backward pass, and end no step. An idle call changes no parameter. A late call belongs
to an update that has ended, and its state is marked with the next.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from .. import _events
from .._adapters.dtensor import local_part
from .._fingerprint import digests
from .._report import Error
from .bindings import Phase

if TYPE_CHECKING:
    from .sessions import Session


def _parameters(optimizer: Any) -> Iterator[Any]:
    for group in vars(optimizer).get("param_groups", ()):
        yield from group["params"]


def _gradients(optimizer: Any) -> Iterator[torch.Tensor]:
    for parameter in _parameters(optimizer):
        if (parameter.is_leaf or parameter.retains_grad) and parameter.grad is not None:
            yield parameter.grad


def _versions(optimizer: Any) -> set[tuple[int, int]]:
    """A backward pass makes new gradients, or adds to old ones in place."""
    return {(id(gradient), 0 if gradient.is_inference() else gradient._version) for gradient in _gradients(optimizer)}


def _digests(tensors: Iterable[torch.Tensor]) -> list[int] | None:
    """None if they cannot be read. Reading waits for the GPU, so it is only for calls that follow no backward pass."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        return None
    with contextlib.suppress(Error), _events.unrecorded(), torch._C._DisableTorchDispatch():
        return digests([local_part(tensor)[0] for tensor in tensors])
    return None


def _may_be_idle(optimizer: Any) -> bool:
    """It spares the jobs that set gradients by hand two readings of their parameters in every step."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    if all(isinstance(rate, (int, float)) and rate == 0 for rate in rates):
        return True
    with _events.unrecorded():
        return all(_is_zero(gradient) for gradient in _gradients(optimizer))


def _is_zero(gradient: torch.Tensor) -> bool:
    found = _digests([gradient])
    return found is not None and found == _digests([torch.zeros_like(gradient)])


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@dataclass
class Call:
    """A call of `step` that is under way."""

    optimizer: Any
    is_late: bool = False
    # Its parameters' digests, if it may turn out to be idle. Until that is known, nothing is marked.
    before: list[int] | None = None
    owes_gradients: bool = False


@dataclass
class _History:
    """What is known of a live optimizer."""

    optimizer: weakref.ref[Any]
    versions: set[tuple[int, int]] = field(default_factory=set)  # of its gradients, before this step's backward passes
    first_versions: set[tuple[int, int]] = field(default_factory=set)  # the same, also if the first leaves none
    last_step: int = -1  # the last that it took part in
    # A GAN's discriminator gets gradients from the generator's loss, and does not use them. These are the ids of the
    # optimizers after which it was last awaited in vain; if it then stepped without them, it is awaited no more.
    missed: frozenset[int] = frozenset()
    steps_apart: bool = False
    late_gradients: list[int] | None = None  # their digests at its last late call in this step


@dataclass
class _Wait:
    thread: int
    stepped: set[int]
    awaited: dict[int, _History]
    calls: list[tuple[int, bool]] = field(
        default_factory=list
    )  # of modules: the place, and whether it tracks gradients

    def has_gradients(self) -> bool:
        optimizers = (history.optimizer() for history in self.awaited.values())
        return any(True for optimizer in optimizers if optimizer is not None for _ in _gradients(optimizer))


class Updates:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._histories: dict[int, _History] = {}
        self._wait: _Wait | None = None
        self._unmarked: dict[int, Any] = {}  # optimizers that stepped inside backward, or late
        self._inner: set[int] = set()  # optimizers that others have called in this step
        self._has_backward = self._has_accumulated = False
        self._has_stepped_in_backward = False
        self._follows_backward = False  # the step before this one had a backward pass
        # The thread and optimizer of the last call, and the threads that were alive then.
        self._last_call: tuple[threading.Thread | None, int, list[threading.Thread]] = None, 0, []
        self._replayed_until = -1  # the count of steps after the last that a CUDA graph ended
        self._begins_step: dict[int, bool] = {}  # by the place of a model call
        self._first_place = 0  # that of this step's first
        self.expects_model_call = True  # none has come since the last update

    def add_optimizer(self, optimizer: Any) -> None:
        """For one that is new, or has loaded a state."""
        if self._history(optimizer).last_step >= 0:
            self._session.trace.fact("record.reloaded", self._session.steps)

    def _history(self, optimizer: Any) -> _History:
        history = self._histories.get(id(optimizer))
        if history is None or history.optimizer() is not optimizer:
            history = self._histories[id(optimizer)] = _History(weakref.ref(optimizer))
        return history

    def _live(self) -> list[tuple[Any, _History]]:
        live = []
        for key, history in list(self._histories.items()):
            if (optimizer := history.optimizer()) is None:
                self._histories.pop(key, None)
            else:
                live.append((optimizer, history))
        return live

    def stop_waiting(self) -> None:
        """The job has gone on to other work, so the update is whole. Other threads' work does not show that."""
        wait = self._wait
        if wait is not None and wait.thread == threading.get_ident() and not is_in_backward():
            self._end_wait(wait)

    def _end_wait(self, wait: _Wait) -> None:
        self._session.trace.fact("record.ended_late", self._session.steps)
        self._session.models.follows_late_end = True
        for history in wait.awaited.values():
            history.missed = frozenset(wait.stepped)
        absent = [optimizer for history in wait.awaited.values() if (optimizer := history.optimizer()) is not None]
        try:
            with self._optimizer_phase():
                self._session.mark_updated(absent, with_state=False)
        finally:
            self._advance(wait.stepped)

    @contextlib.contextmanager
    def _optimizer_phase(self) -> Iterator[None]:
        depth = self._session.hook.enter(Phase.OPTIMIZER, 0)
        try:
            yield
        finally:
            self._session.hook.leave(depth)

    def before_model_call(self) -> None:
        wait = self._wait
        if len(self._histories) > 1:
            place = hash(tuple((id(frame.f_code), line) for frame, line in traceback.walk_stack(sys._getframe())))
            if wait is not None and not self._begins_step.get(place) and wait.has_gradients():
                wait.calls.append((place, torch.is_grad_enabled()))
                return
            self._begins_step.setdefault(place, True)
            self._first_place = place
        self.stop_waiting()
        self.expects_model_call = self._wait is not None

    def before_backward(self, accumulates: bool) -> None:
        if (wait := self._wait) is not None:
            self.stop_waiting()
            if self._wait is None and (places := [place for place, tracks in wait.calls if tracks]):
                # That was this step's forward pass.
                self._begins_step.setdefault(places[0], True)
                self.expects_model_call = False
        is_first, self._has_backward = not self._has_backward, True
        # A pipeline first finds its shapes, with a pass that leaves no gradients.
        if is_first or (accumulates and not self._has_accumulated):
            self._has_accumulated = accumulates
            live = self._live()
            for optimizer, history in live if len(live) > 1 else ():
                now = _versions(optimizer)
                history.first_versions = now if is_first else history.first_versions
                history.versions = now & history.first_versions if accumulates else set()

    def after_backward(self) -> None:
        if self._has_stepped_in_backward:
            with self._optimizer_phase():
                self._begin_wait()

    def add_inner_call(self, optimizer: Any) -> None:
        self._inner.add(id(optimizer))

    def begin_call(self, optimizer: Any, has_closure: bool) -> Call:
        """The caller marks the gradients of a call with a closure, once that has made them."""
        call = Call(optimizer, owes_gradients=has_closure)
        self._note_thread(optimizer)
        if not (self._has_backward or has_closure):
            call.is_late = self._is_late(optimizer)
            call.before = _digests(_parameters(optimizer)) if _may_be_idle(optimizer) else None
        if call.before is None:
            is_repeat = call.is_late and self._history(optimizer).last_step >= self._session.steps - 1
            is_repeat |= self._wait is not None and id(optimizer) in self._wait.stepped
            self._session.mark_call(optimizer, has_gradients=not (has_closure or is_repeat))
        return call

    def skip_call(self, optimizer: Any) -> None:
        """A scaler has found an overflow."""
        self._session.trace.fact("record.skipped", self._session.steps)
        with self._optimizer_phase():
            self._session.mark_call(optimizer, has_gradients=True)
            self.end_call(Call(optimizer))

    def _is_late(self, optimizer: Any) -> bool:
        """Otherwise its gradients were made in a way that we do not see, and it begins an update."""
        if not self._follows_backward:
            return False
        history = self._history(optimizer)
        if history.late_gradients is not None:
            return self.expects_model_call and history.late_gradients == _digests(_gradients(optimizer)) != []
        history.late_gradients = _digests(_gradients(optimizer)) or []
        return self.expects_model_call or history.last_step < self._session.steps - 1

    def _note_thread(self, optimizer: Any) -> None:
        """Threads that each train share one count of steps, in whatever order they are scheduled."""
        if not is_in_backward():
            thread, (last_thread, last_optimizer, alive) = threading.current_thread(), self._last_call
            if thread is not last_thread and id(optimizer) != last_optimizer and thread in alive:
                self._session.trace.fact("record.concurrent_threads", 1)
            self._last_call = thread, id(optimizer), threading.enumerate()

    def end_call(self, call: Call) -> None:
        optimizer, history = call.optimizer, self._history(call.optimizer)
        if call.before is not None:
            if call.before == _digests(_parameters(optimizer)):
                history.late_gradients = None
                return
            self._session.mark_call(optimizer, has_gradients=False)
        history.last_step = self._session.steps - call.is_late
        if (wait := self._wait) is not None:
            self._join(wait, optimizer)
            return
        self._unmarked[id(optimizer)] = optimizer
        if call.is_late:
            history.steps_apart = False
            self._begins_step[self._first_place] = False
        elif is_in_backward():
            self._has_stepped_in_backward = True
        else:
            self._begin_wait()

    def _join(self, wait: _Wait, optimizer: Any) -> None:
        is_new = id(optimizer) not in wait.stepped
        wait.stepped.add(id(optimizer))
        self._begins_step.update((place, False) for place, _ in wait.calls)
        wait.calls.clear()
        for key in (id(optimizer), *self._inner):
            wait.awaited.pop(key, None)
        try:
            self._session.mark_updated([optimizer] if is_new else [], with_state=True)
        finally:
            if not wait.awaited:
                self._advance(wait.stepped)

    def _awaited(self, stepped: dict[int, Any]) -> dict[int, _History]:
        """One that shares a parameter with those that stepped is their wrapper, or has been replaced by them."""
        others = [entry for entry in self._live() if id(entry[0]) not in stepped and id(entry[0]) not in self._inner]
        if not others or not self._has_backward:
            return {}
        updated = {id(parameter) for optimizer in stepped.values() for parameter in _parameters(optimizer)}
        return {
            id(optimizer): history
            for optimizer, history in others
            if not (history.steps_apart and history.missed.issuperset(stepped))
            and (_versions(optimizer) - history.versions or self._has_gradients_to_copy(optimizer))
            and updated.isdisjoint(map(id, _parameters(optimizer)))
        }

    def _has_gradients_to_copy(self, optimizer: Any) -> bool:
        """Master copies may get their gradients only as their own optimizer is about to step."""
        return any(each.grad is not None for each in self._session.models.copied_by(optimizer, self._session.steps))

    def _begin_wait(self) -> None:
        """Marks all state but that of the optimizers still to come. With none to come, it ends the step."""
        unmarked, self._unmarked, self._has_stepped_in_backward = self._unmarked, {}, False
        step = self._session.steps
        stepped = {key: each for key, each in unmarked.items() if self._history(each).last_step == step}
        awaited: dict[int, _History] = {}
        try:
            awaited = self._awaited(stepped)
            left_out = [optimizer for history in awaited.values() if (optimizer := history.optimizer()) is not None]
            self._session.mark_state(
                [each for key, each in unmarked.items() if key not in awaited],
                {
                    id(parameter)
                    for optimizer in left_out
                    for parameter in (*_parameters(optimizer), *self._session.models.copied_by(optimizer, step))
                },
            )
        finally:
            # Also where a signal's handler raises an error: the update has happened.
            if awaited:
                self._wait, self.expects_model_call = _Wait(threading.get_ident(), set(stepped), awaited), True
            else:
                self._advance(set(stepped))

    def end_step(self, *optimizers: Any) -> None:
        """For whoever knows that the step is over: a framework, the guard, or `firstdiff.step`."""
        if (wait := self._wait) is not None:
            for optimizer in optimizers:
                if self._wait is wait:
                    self._join(wait, optimizer)
            if self._wait is wait:
                self._end_wait(wait)
            return
        unmarked, self._unmarked = self._unmarked, {}
        unmarked.update((id(optimizer), optimizer) for optimizer in optimizers if optimizer is not None)
        try:
            self._session.mark_state(list(unmarked.values()), set())
        finally:
            self._advance(set())

    def end_replayed_step(self, optimizers: list[Any]) -> None:
        """A CUDA graph has run these optimizers' steps."""
        self.end_step(*optimizers)
        self._replayed_until = self._session.steps

    def end_declared_step(self) -> None:
        """For `firstdiff.step`. After a replay that has ended its own step, it says nothing new."""
        is_ended, self._replayed_until = self._replayed_until == self._session.steps, -1
        if not is_ended:
            self.end_step()

    def finish(self) -> list[Any]:
        """Ends an update that is open as the recording ends. Returns the optimizers whose state is not marked."""
        if self._wait is not None:
            self._end_wait(self._wait)
        unmarked, self._unmarked = self._unmarked, {}
        return list(unmarked.values())

    def _advance(self, stepped: set[int]) -> None:
        for optimizer, history in self._live():
            history.late_gradients = None
            if id(optimizer) in stepped and history.missed:
                history.steps_apart = history.missed.isdisjoint(stepped)
        self._follows_backward, self._has_backward, self._first_place = self._has_backward, False, 0
        self._wait, self._inner, self._has_stepped_in_backward, self.expects_model_call = None, set(), False, True
        self._session.advance()
