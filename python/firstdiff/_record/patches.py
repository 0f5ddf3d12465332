"""Tells the session what PyTorch's callbacks cannot: module calls, loaders, reseeds, backward passes and steps.

The last two come from `_events.py`. The patches are put in once and stay. Each passes straight through while nothing
is being recorded, and while Dynamo is tracing, so that it causes no graph break.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.utils.data import DataLoader, _utils
from torch.utils.data.dataloader import _BaseDataLoaderIter

from .. import _adapters, _events
from .._adapters import inductor, triton
from .._adapters.layout import FrameworkStep
from .._events import Backward, StepArguments
from .._patching import Function, hide_from_dynamo, hide_members_from_dynamo, replace
from . import collectives, cuda, facts, kernels, sessions, trace
from .bindings import Phase, Role


class _Progress(threading.local):
    # The outermost optimizer step under way: the id of its frame, and the hook's scope depth.
    stepping: tuple[int, int] | None = None


_progress = _Progress()


def _watch_module_call(call: Function) -> Function:
    def _call_impl(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return call(self, *args, **kwargs)
        session = sessions.recording or sessions.resume_after_fork()
        if session is None or session is not sessions.recording:
            return call(self, *args, **kwargs)
        depth, is_model = divmod(session.enter_module(self), 2)
        try:
            if is_model:
                session.safely(session.begin_training)
                session.safely(session.trace.mark_all, Role.MODEL_INPUT, "", (args, kwargs))
            output = call(self, *args, **kwargs)
            session.safely(session.trace.mark_all, Role.MODEL_OUTPUT if is_model else Role.MODULE_OUTPUT, "", output)
            return output
        finally:
            session.hook.leave(depth)

    return _call_impl


def _watch_loading(load: Function, makes_iterator: bool) -> Function:
    def loading(self: Any) -> Any:
        session = None if is_dynamo_compiling() else sessions.current
        if session is None:
            return load(self)
        number = session.loader_number(self)
        depth = session.hook.enter(Phase.DATA, number)
        try:
            result = load(self)
            if makes_iterator:
                session.number_iterator(result, number)
            return result
        finally:
            session.hook.leave(depth)

    return loading


def _watch_worker(work: Function) -> Function:
    def worker_loop(*args: Any, **kwargs: Any) -> Any:
        sessions.discard_in_worker()
        return work(*args, **kwargs)

    return worker_loop


def _watch_reseeding(reseed: Function, name: str) -> Function:
    def reseeding(*args: Any, **kwargs: Any) -> Any:
        result = reseed(*args, **kwargs)
        if not is_dynamo_compiling() and (session := sessions.recording_ops):
            session.hook.reseeded(session.trace.id_of(f"torch.{name}"))
        return result

    return reseeding


def _watch_joining(join: Function) -> Function:
    def joining(*args: Any, **kwargs: Any) -> Any:
        result = join(*args, **kwargs)
        if session := sessions.current or sessions.resume_after_fork():
            session.safely(facts.record_ranks, session.trace)
        return result

    return joining


def _add_module(module: Module, *_: object) -> None:
    if not is_dynamo_compiling() and (session := sessions.current):
        session.models.add_module(module)


def _add_owner(module: Module, *_: object) -> None:
    if not is_dynamo_compiling() and (session := sessions.current):
        session.models.add_owner(module)


def _watch_unpickling(set_state: Function) -> Function:
    def restore(self: Module, state: Any) -> None:
        set_state(self, state)
        _add_module(self)

    return restore


def _is_inside(step: FrameType, outer_id: int) -> bool:
    """Whether a caller of this step is the step whose frame has that id. Ids are reused, so its code must match too."""
    frame = step.f_back
    while frame is not None and (id(frame) != outer_id or frame.f_code is not step.f_code):
        frame = frame.f_back
    return frame is not None


def _watch_closure(closure: Function, optimizer: Any) -> Function:
    """Lightning and LBFGS run forward and backward in the closure of `step`, so gradients exist only after it."""
    has_run = False

    @functools.wraps(closure)
    def evaluating(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        if is_dynamo_compiling() or _progress.stepping is None or (session := sessions.recording) is None:
            return closure(*args, **kwargs)
        session.hook.leave(_progress.stepping[1])
        try:
            loss = closure(*args, **kwargs)
        finally:
            session.hook.enter(Phase.OPTIMIZER, 0)
        if not has_run:
            has_run = True
            session.safely(session.models.after_closure, optimizer)
        return loss

    return hide_from_dynamo(evaluating, with_callees=False)


def _with_closure_watched(args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepArguments | None:
    """None if the step has no closure."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not isinstance(closure, (FunctionType, MethodType, functools.partial)):
        return None
    watched = _watch_closure(closure, args[0])
    return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": watched})


class _Recorder(_events.Subscriber):
    def run_backward(self, backward: Backward, run: Callable[[], Any]) -> Any:
        if (session := sessions.recording) is None:
            return run()
        if backward.is_outermost and backward.accumulates:
            session.safely(session.trace.mark_all, Role.LOSS, "", backward.roots)
        depth = session.hook.enter(Phase.BACKWARD, 0)
        try:
            gradients = run()
            if backward.is_outermost and not backward.accumulates and not session.has_optimizer:
                session.safely(session.trace.mark_all, Role.LEAF_GRADIENT, "", gradients)
            return gradients
        finally:
            session.hook.leave(depth)

    def before_step(self, optimizer: Any, arguments: StepArguments, frame: FrameType | None) -> StepArguments | None:
        """An optimizer that wraps another, or calls its base class, makes one step and not two."""
        if frame is None or (session := sessions.current) is None or _adapters.is_allocating_state():
            return None
        if _progress.stepping is not None:
            if _is_inside(frame, _progress.stepping[0]):
                return None
            # That step ended by an exception.
            session.hook.leave(_progress.stepping[1])
        session.has_optimizer = True
        _progress.stepping = id(frame), session.hook.enter(Phase.OPTIMIZER, 0)
        if not sessions.recording:
            return None
        replaced = _with_closure_watched(*arguments)
        session.safely(session.models.before_step, optimizer, has_gradients=replaced is None)
        return replaced

    def after_step(self, optimizer: Any, frame: FrameType | None) -> None:
        if frame is None or _progress.stepping is None or _progress.stepping[0] != id(frame):
            return
        depth, _progress.stepping = _progress.stepping[1], None
        if session := sessions.current:
            if session.models.masters is None:
                session.safely(session.end_step, optimizer)
            session.hook.leave(depth)

    def abort_step(self, optimizer: Any) -> None:
        """The trace should hold the step at which the guard found a drift."""
        if session := sessions.current:
            session.safely(session.end_step, optimizer)

    def muted(self) -> contextlib.AbstractContextManager[object]:
        return sessions.current.trace.muted() if sessions.current else contextlib.nullcontext()


def _begin_framework_step(session: sessions.Session, step: FrameworkStep) -> None:
    for key, value in step.settings():
        session.trace.fact(f"setting.{key}", value)
    session.models.before_framework_step(step.optimizer(), step.masters())


def _run_framework_step(step: FrameworkStep, run: Callable[[], Any]) -> Any:
    if (session := sessions.current) is None:
        return run()
    session.has_optimizer = True
    depth = session.hook.enter(Phase.OPTIMIZER, 0)
    session.models.masters = []
    try:
        if sessions.recording:
            session.safely(_begin_framework_step, session, step)
        result = run()
        if sessions.current is session:
            session.safely(lambda: session.end_step(step.optimizer()))
        return result
    finally:
        session.models.masters = None
        session.hook.leave(depth)


@functools.cache
def install() -> None:
    for module in (sessions, trace, collectives, cuda, sys.modules[__name__]):
        hide_members_from_dynamo(module)
    sessions.watch_process()
    _adapters.watch_steps(hide_from_dynamo(_run_framework_step, with_callees=False))
    replace(_watch_module_call, "_call_impl", Module)
    replace(_watch_unpickling, "__setstate__", Module)
    replace(functools.partial(_watch_loading, makes_iterator=True), "__iter__", DataLoader)
    replace(functools.partial(_watch_loading, makes_iterator=False), "__next__", _BaseDataLoaderIter)
    replace(_watch_worker, "_worker_loop", _utils.worker)
    for name in ("seed", "set_rng_state"):
        replace(functools.partial(_watch_reseeding, name=name), name, torch.random, torch)
    # Dynamo and TorchScript know manual_seed by its identity, so it stays where its body can be wrapped instead.
    seeding = functools.partial(_watch_reseeding, name="manual_seed")
    if hasattr(torch.random, "_manual_seed_impl"):
        replace(seeding, "_manual_seed_impl", torch.random)
    else:
        replace(seeding, "manual_seed", torch.random, torch)
    torch.nn.modules.module.register_module_module_registration_hook(_add_module)
    torch.nn.modules.module.register_module_parameter_registration_hook(_add_owner)
    torch.nn.modules.module.register_module_buffer_registration_hook(_add_owner)
    _events.subscribe(_Recorder())
    # PyTorch's wrapper of `step` calls the hooks, and computes nothing. If it were compiled, steps would go uncounted.
    hide_from_dynamo(torch.optim.Optimizer.profile_hook_step(install), with_callees=False)
    inductor.install()
    triton.install()
    kernels.install()
    if torch.version.cuda:
        cuda.install()
    if torch.distributed.is_available():
        replace(_watch_joining, "init_process_group", torch.distributed.distributed_c10d, torch.distributed)
        if hasattr(torch.distributed.distributed_c10d, "_new_group_with_tag"):
            replace(_watch_joining, "_new_group_with_tag", torch.distributed.distributed_c10d)
        collectives.install()
