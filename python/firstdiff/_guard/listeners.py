"""Tells each guard and gradient sync what the job does.

Steps and backward passes come from `_events.py`. This file adds what only they need: checkpoints, the ranks that
exchange activations, and the end of the process group. The patches are put in once and stay, and pass straight through
while nobody listens.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from .. import _events
from .._adapters import local_sgd
from .._adapters.layout import FrameworkStep, Master
from .._events import Backward, StepArguments
from .._patching import Function, hide_from_dynamo, replace, when_imported
from .._report import Error
from .param_table import as_optimizers

_SAVER = "torch.distributed.checkpoint.state_dict_saver"
# In a compiled step, a function with this decorator runs as it is, between graphs.
_eager = torch._compile._disable_dynamo


class Listener:
    def follows(self, optimizer: Any) -> bool:
        """Whether it wants to hear of this optimizer's steps."""
        return False

    def note_masters(self, optimizer: Any, masters: Callable[[], list[Master]]) -> None:
        """A framework is about to step the optimizer."""

    def before_step(self, optimizer: Any) -> None:
        pass

    def after_step(self, optimizer: Any) -> None:
        """Also after one that a GradScaler or a framework skipped."""

    def before_backward(self) -> None:
        pass

    def after_backward(self, roots: Any) -> None:
        pass

    def before_save(self, state: Any, group: Any) -> None:
        pass

    def before_torch_save(self, saved: Any, place: str) -> None:
        """Other ranks may not be saving. `place` is the file and line of the call."""

    def after_averaging(self, group: Any) -> None:
        """Local SGD has averaged the parameters over this process group."""

    def leave_group(self) -> None:
        """The job's process group is destroyed, or the process is ending."""


_listeners: list[Listener] = []
# The ranks that this one has passed activations to or from, as pipeline stages and experts do.
peers: set[int] = set()
# Those of them that it has sent to or received from.
stage_peers: set[int] = set()


class _Progress(threading.local):
    steps_ended = 0
    # Inside a Join, ranks take different numbers of steps.
    joins = 0
    has_scalar_loss = False
    is_in_framework_step = False


_progress = _Progress()
# Of the process that has set up the process group. A forked child has no part in that.
_process_id = [os.getpid()]


def add(listener: Listener) -> None:
    """The newest is told first, so that a guard in the job's code repairs before that of `firstdiff guard` checks."""
    _install()
    if not _listeners:
        _forget_peers()
    _listeners.insert(0, listener)


def remove(listener: Listener) -> None:
    _listeners[:] = [other for other in _listeners if other is not listener]


def _forget_peers() -> None:
    peers.clear()
    stage_peers.clear()
    _progress.has_scalar_loss = False


def has_scalar_loss() -> bool:
    return _progress.has_scalar_loss


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _callers() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _listeners_for(optimizer: Any) -> list[Listener]:
    """The listeners for which this call of `step` counts.

    It does not inside the step of another optimizer that they follow, nor where loading or saving a checkpoint
    steps only to allocate the optimizer's state.
    """
    followers = [listener for listener in list(_listeners) if listener.follows(optimizer)]
    if not followers or _progress.joins or _progress.is_in_framework_step or not is_distributed():
        return []
    stepping = []
    for frame in _callers():
        if frame.f_code.co_name == "_init_optim_state":
            return []
        if frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer":
            stepping.append(frame)
    outer = [frame.f_locals.get("self") for frame in stepping[1:]]
    return [listener for listener in followers if not any(map(listener.follows, outer))]


@hide_from_dynamo
def _after_skipped_step(optimizer: Any) -> None:
    try:
        optimizers = as_optimizers(optimizer)
    except Error:
        return
    for inner in optimizers:
        for listener in _listeners_for(inner):
            listener.after_step(inner)


@hide_from_dynamo
def _notify(event: str, *args: Any) -> None:
    for listener in list(_listeners) if is_distributed() else ():
        getattr(listener, event)(*args)


class _Dispatcher(_events.Subscriber):
    def run_backward(self, backward: Backward, run: Callable[[], Any]) -> Any:
        if not (backward.is_outermost and backward.accumulates):
            return run()
        _progress.has_scalar_loss |= any(isinstance(root, torch.Tensor) and not root.ndim for root in backward.roots)
        _notify("before_backward")
        result = run()
        _notify("after_backward", backward.roots)
        return result

    def before_save(self, saved: Any, caller: FrameType) -> None:
        # PyTorch itself calls it to pickle tensors, and to write the parts of a distributed checkpoint.
        is_internal = caller.f_globals.get("__name__", "").startswith("torch.")
        if _progress.steps_ended and not (is_internal or _progress.joins) and os.getpid() == _process_id[0]:
            _notify("before_torch_save", saved, f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}")

    def run_scaled_step(self, optimizer: Any, run: Callable[[], Any]) -> Any:
        """A rank that overflows alone skips its step alone, and must still meet the others."""
        before = _progress.steps_ended
        result = run()
        if _progress.steps_ended == before:
            _after_skipped_step(optimizer)
        return result

    def run_framework_step(self, step: FrameworkStep, run: Callable[[], Any]) -> Any:
        """The model is updated only as it ends, so the optimizers' own calls do not count."""
        try:
            optimizers = step.optimizers()
        except AttributeError:
            return run()
        masters = functools.cache(step.masters)
        for index, optimizer in enumerate(optimizers):
            for listener in _listeners_for(optimizer):
                listener.note_masters(optimizer, functools.partial(lambda place: masters()[place], index))
        for optimizer in optimizers:
            for listener in _listeners_for(optimizer):
                listener.before_step(optimizer)
        _progress.is_in_framework_step = True
        try:
            result = run()
        finally:
            _progress.is_in_framework_step = False
        _progress.steps_ended += 1
        for optimizer in optimizers:
            for listener in _listeners_for(optimizer):
                listener.after_step(optimizer)
        return result

    @_eager
    def before_step(self, optimizer: Any, arguments: StepArguments, frame: FrameType | None) -> None:
        for listener in _listeners_for(optimizer):
            listener.before_step(optimizer)

    @_eager
    def after_step(self, optimizer: Any, frame: FrameType | None) -> None:
        _progress.steps_ended += 1
        try:
            for listener in _listeners_for(optimizer):
                listener.after_step(optimizer)
        except Error:
            _events.abort_step(optimizer)
            raise


def _watch_saving(work: Function, callers: tuple[str, ...]) -> Function:
    """It wraps what `save` calls first, since the job may have imported `save` itself by name."""

    def saving(*args: Any, **kwargs: Any) -> Any:
        # The recorder may have wrapped it too.
        caller = next((frame for frame in _callers() if frame.f_globals.get("__name__") == _SAVER), sys._getframe())
        # A background thread writes what `async_save` has staged, and that has been checked.
        is_training_thread = _progress.steps_ended or threading.current_thread() is threading.main_thread()
        if caller.f_code.co_name in callers and is_training_thread and not (options := caller.f_locals).get("no_dist"):
            _notify("before_save", options["state_dict"], options.get("process_group"))
        return work(*args, **kwargs)

    return saving


def _watch_transfer(transfer: Function) -> Function:
    def transferring(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and len(args) > 1:
            with contextlib.suppress(ValueError, RuntimeError):
                stage_peers.add(dist.get_global_rank(self, args[1]))
                peers.update(stage_peers)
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


def _watch_averaging(average: Function) -> Function:
    def averaging(params: Any, process_group: Any) -> None:
        average(params, process_group)
        _notify("after_averaging", process_group)

    return averaging


def _leave_group() -> None:
    _forget_peers()
    for listener in list(_listeners):
        listener.leave_group()


def _watch_default_group(update: Function) -> Function:
    def updating(group: Any) -> Any:
        _leave_group()
        _process_id[0] = os.getpid()
        return update(group)

    return updating


def _watch_checkpoints(state_dict_saver: ModuleType) -> None:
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

    _events.subscribe(_Dispatcher(), changes_state=True)
    for name in ("send", "recv"):
        replace(_watch_transfer, name, dist.ProcessGroup)
    for name in ("alltoall", "alltoall_base", "all_to_all_single"):
        if hasattr(dist.ProcessGroup, name):
            replace(_watch_shuffle, name, dist.ProcessGroup)
    for name, change in (("__enter__", 1), ("__exit__", -1)):
        replace(functools.partial(_watch_joining, change=change), name, Join)
    replace(_watch_default_group, "_update_default_pg", dist.distributed_c10d)
    when_imported(f"{local_sgd.PACKAGE}.utils", lambda utils: replace(_watch_averaging, "average_parameters", utils))
    when_imported(_SAVER, _watch_checkpoints)
    atexit.register(_leave_group)
