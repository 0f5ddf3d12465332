"""Tells guards and cures what the job does: steps, backward passes, checkpoints and the end of its process group.

The wrappers are put in once and stay, and pass straight through while nobody listens.
"""

import atexit
import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._patching import Function, hide_from_dynamo, replace
from .._report import Error
from .inventory import as_optimizers


class Listener:
    def follows(self, optimizer: Any) -> bool:
        return False

    def before_step(self, optimizer: Any) -> None:
        pass

    def after_step(self, optimizer: Any) -> None:
        """Also after one that a GradScaler skipped."""

    def before_backward(self) -> None:
        pass

    def after_backward(self, roots: Any) -> None:
        pass

    def before_save(self, state: Any, group: Any) -> None:
        pass

    def leave_group(self) -> None:
        """The job's process group is destroyed, or the process is ending."""


listeners: list[Listener] = []
# The ranks that this one has passed activations to or from, as pipeline stages and experts do.
peers: set[int] = set()


class _Progress(threading.local):
    steps_ended = 0
    # Inside a Join, ranks take different numbers of steps.
    joins = 0


_progress = _Progress()


def add(listener: Listener) -> None:
    """The newest hears first, so the guard of `firstdiff guard` finds what the job's own has repaired."""
    _install()
    if not listeners:
        peers.clear()
    listeners.insert(0, listener)


def remove(listener: Listener) -> None:
    listeners[:] = [other for other in listeners if other is not listener]


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _recording() -> Any:
    return getattr(sys.modules.get("firstdiff._session"), "current", None)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """For work that only looks: it stays out of the autograd graph, and out of a recording."""
    session = _recording()
    with torch.no_grad(), session.trace.muted() if session else contextlib.nullcontext():
        yield


def _callers() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _followers(optimizer: Any) -> list[Listener]:
    """Those for whom this is a step. One inside another is not, nor one that only makes room for a checkpoint."""
    followers = [listener for listener in list(listeners) if listener.follows(optimizer)]
    if not followers or _progress.joins or not is_distributed():
        return []
    stepping = []
    for frame in _callers():
        if frame.f_code.co_name == "_init_optim_state":
            return []
        if frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer":
            stepping.append(frame)
    outer = [frame.f_locals.get("self") for frame in stepping[1:]]
    return [listener for listener in followers if not any(map(listener.follows, outer))]


def _before_step(optimizer: Any, *_: object) -> None:
    for listener in _followers(optimizer):
        listener.before_step(optimizer)


def _after_step(optimizer: Any, *_: object) -> None:
    _progress.steps_ended += 1
    try:
        for listener in _followers(optimizer):
            listener.after_step(optimizer)
    except Error:
        # The recording's own hook comes later, and its trace should hold the step that drifted.
        if session := _recording():
            session.safely(session.end_step, optimizer)
        raise


def _watch_scaled_step(step: Function) -> Function:
    """A rank that overflows alone skips its step alone, and must still meet the others."""

    def stepping(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return step(self, optimizer, *args, **kwargs)
        before = _progress.steps_ended
        result = step(self, optimizer, *args, **kwargs)
        if _progress.steps_ended == before:
            _after_skipped_step(optimizer)
        return result

    return stepping


@hide_from_dynamo
def _after_skipped_step(optimizer: Any) -> None:
    try:
        optimizers = as_optimizers(optimizer)
    except Error:
        return
    for inner in optimizers:
        for listener in _followers(inner):
            listener.after_step(inner)


@hide_from_dynamo
def _tell(event: str, *args: Any) -> None:
    for listener in list(listeners) if is_distributed() else ():
        getattr(listener, event)(*args)


def _watch_backward(run: Function) -> Function:
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or torch._C._current_graph_task_id() != -1 or not kwargs.get("accumulate_grad", True):
            return run(roots, *args, **kwargs)
        _tell("before_backward")
        result = run(roots, *args, **kwargs)
        _tell("after_backward", roots)
        return result

    return run_backward


def _watch_saving(work: Function, callers: tuple[str, ...]) -> Function:
    """It wraps what `save` calls first, since the job may have imported `save` itself by name."""

    def saving(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        # A background thread writes what `async_save` has staged, and that has been checked.
        is_training_thread = _progress.steps_ended or threading.current_thread() is threading.main_thread()
        if caller.f_code.co_name in callers and is_training_thread and not (options := caller.f_locals).get("no_dist"):
            _tell("before_save", options["state_dict"], options.get("process_group"))
        return work(*args, **kwargs)

    return saving


def _watch_transfer(transfer: Function) -> Function:
    def transferring(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and len(args) > 1:
            with contextlib.suppress(ValueError, RuntimeError):
                peers.add(dist.get_global_rank(self, args[1]))
        return transfer(self, *args, **kwargs)

    return transferring


def _watch_shuffle(shuffle: Function) -> Function:
    def shuffling(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            with contextlib.suppress(KeyError, ValueError):
                peers.update(rank for rank in dist.get_process_group_ranks(self) if rank != dist.get_rank())
        return shuffle(self, *args, **kwargs)

    return shuffling


def _watch_joining(method: Function, change: int) -> Function:
    def joining(*args: Any) -> Any:
        _progress.joins = max(0, _progress.joins + change)
        return method(*args)

    return joining


def _leave_group() -> None:
    peers.clear()
    for listener in list(listeners):
        listener.leave_group()


def _watch_default_group(update: Function) -> Function:
    def updating(group: Any) -> Any:
        _leave_group()
        return update(group)

    return updating


@functools.cache
def watch_checkpoints() -> None:
    from torch.distributed.checkpoint import state_dict_saver

    for name, callers in (
        ("_stateful_to_state_dict", ("save", "async_save")),
        ("_save_state_dict", ("save_state_dict",)),
    ):
        replace(functools.partial(_watch_saving, callers=callers), name, state_dict_saver)


@functools.cache
def _install() -> None:
    if not dist.is_available():
        return
    from torch.distributed.algorithms.join import Join

    # In a compiled step they run as they are, between graphs.
    eager: Any = torch._compile._disable_dynamo
    register_optimizer_step_pre_hook(eager(_before_step))
    # First, so that a recording sees each step as a repair has left it.
    hooks: Any = _global_optimizer_post_hooks
    hooks.move_to_end(register_optimizer_step_post_hook(eager(_after_step)).id, last=False)
    replace(_watch_backward, "_engine_run_backward", torch.autograd, torch.autograd.graph)
    replace(_watch_scaled_step, "step", torch.amp.GradScaler)
    for name in ("send", "recv"):
        replace(_watch_transfer, name, dist.ProcessGroup)
    for name in ("alltoall", "alltoall_base", "all_to_all_single"):
        if hasattr(dist.ProcessGroup, name):
            replace(_watch_shuffle, name, dist.ProcessGroup)
    for name, change in (("__enter__", 1), ("__exit__", -1)):
        replace(functools.partial(_watch_joining, change=change), name, Join)
    replace(_watch_default_group, "_update_default_pg", dist.distributed_c10d)
    atexit.register(_leave_group)
