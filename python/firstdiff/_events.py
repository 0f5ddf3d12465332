"""The one set of patches on backward and on the `step` of optimizers and their wrappers, for recorder and guard.

The patches are put in once and stay. When both have subscribed, the order is fixed, whichever came first:

    backward:  guard [ recorder [ autograd ] ]     so the guard's reductions are not recorded as part of backward
    step:      recorder [ guard [ optimizer ] ]    so the recorder sees the step as a repair has left it
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import _adapters
from ._adapters.layout import FrameworkStep
from ._patching import Function, hide_from_dynamo, replace

# The arguments of a call to `step`, which begin with the optimizer.
StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


class Backward(NamedTuple):
    roots: Any
    # Reentrant checkpointing calls backward from inside backward, on tensors that are no losses.
    is_outermost: bool
    # False for `torch.autograd.grad`, which returns the gradients.
    accumulates: bool


class Subscriber:
    """`frame` is that of PyTorch's wrapper around `step`, or None while Dynamo is tracing it."""

    def run_backward(self, backward: Backward, run: Callable[[], Any]) -> Any:
        return run()

    def run_scaled_step(self, optimizer: Any, run: Callable[[], Any]) -> Any:
        """`GradScaler.step`, which calls the optimizer's `step` unless the gradients overflowed."""
        return run()

    def run_framework_step(self, step: FrameworkStep, run: Callable[[], Any]) -> Any:
        """That of DeepSpeed or Megatron, which calls optimizers' `step` unless the gradients overflowed."""
        return run()

    def before_step(self, optimizer: Any, arguments: StepArguments, frame: FrameType | None) -> StepArguments | None:
        """May return other arguments for the step."""
        return None

    def after_step(self, optimizer: Any, frame: FrameType | None) -> None:
        pass

    def abort_step(self, optimizer: Any) -> None:
        """The optimizer has stepped, but another subscriber raises an error, so `after_step` will not come."""

    def before_save(self, saved: Any, caller: FrameType) -> None:
        """`torch.save` has not opened its file yet."""

    def muted(self) -> contextlib.AbstractContextManager[object]:
        """A context whose ops this subscriber ignores."""
        return contextlib.nullcontext()


_subscribers: list[Subscriber] = []


def subscribe(subscriber: Subscriber, *, changes_state: bool = False) -> None:
    """One that changes the job's state hears of a step's end first: before the others, and the job's global hooks."""
    after_step_hook = _install()
    hide_from_dynamo(type(subscriber).run_backward, with_callees=False)
    hide_from_dynamo(type(subscriber).run_scaled_step, with_callees=False)
    hide_from_dynamo(type(subscriber).run_framework_step, with_callees=False)
    _subscribers.insert(0 if changes_state else len(_subscribers), subscriber)
    if changes_state:
        hooks: Any = _global_optimizer_post_hooks
        hooks.move_to_end(after_step_hook, last=False)


def abort_step(optimizer: Any) -> None:
    for subscriber in _subscribers:
        subscriber.abort_step(optimizer)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For work that only reads: it stays out of the autograd graph, and out of a recording."""
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for subscriber in _subscribers:
            stack.enter_context(subscriber.muted())
        yield


def _watch_backward(engine: Function) -> Function:
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return engine(roots, *args, **kwargs)
        backward = Backward(roots, torch._C._current_graph_task_id() == -1, kwargs.get("accumulate_grad", True))
        run: Callable[[], Any] = functools.partial(engine, roots, *args, **kwargs)
        for subscriber in reversed(_subscribers):
            run = functools.partial(subscriber.run_backward, backward, run)
        return run()

    return run_backward


def _watch_scaled_step(step: Function) -> Function:
    def run_scaled_step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return step(self, optimizer, *args, **kwargs)
        run: Callable[[], Any] = functools.partial(step, self, optimizer, *args, **kwargs)
        for subscriber in _subscribers:
            run = functools.partial(subscriber.run_scaled_step, optimizer, run)
        return run()

    return run_scaled_step


def _run_framework_step(step: FrameworkStep, run: Callable[[], Any]) -> Any:
    if not is_dynamo_compiling():
        for subscriber in _subscribers:
            run = functools.partial(subscriber.run_framework_step, step, run)
    return run()


def _watch_saving(check_file: Function) -> Function:
    """It wraps what `torch.save` calls first, since the job may have imported `save` itself by name."""

    def checking_file(file: Any) -> None:
        check_file(file)
        save = sys._getframe(1)
        for subscriber in _subscribers:
            subscriber.before_save(save.f_locals.get("obj"), save.f_back or save)

    return checking_file


@hide_from_dynamo
def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepArguments | None:
    frame = None if is_dynamo_compiling() else sys._getframe(1)
    replaced = None
    for subscriber in reversed(_subscribers):
        replaced = subscriber.before_step(optimizer, replaced or (args, kwargs), frame) or replaced
    return replaced


@hide_from_dynamo
def _after_step(optimizer: Any, _args: object, _kwargs: object) -> None:
    frame = None if is_dynamo_compiling() else sys._getframe(1)
    for subscriber in _subscribers:
        subscriber.after_step(optimizer, frame)


@functools.cache
def _install() -> int:
    """Returns the id of the hook that follows each step."""
    hide_from_dynamo(Backward.__new__)
    replace(_watch_backward, "_engine_run_backward", torch.autograd, torch.autograd.graph)
    replace(_watch_scaled_step, "step", torch.amp.GradScaler)
    replace(_watch_saving, "_check_save_filelike", torch.serialization)
    _adapters.watch_steps(hide_from_dynamo(_run_framework_step, with_callees=False))
    register_optimizer_step_pre_hook(_before_step)
    return register_optimizer_step_post_hook(_after_step).id
