"""Tells the session what PyTorch's callbacks cannot: module calls, backward passes, loaders, steps and reseeds.

The wrappers are put in once and stay. Each passes straight through while nothing is being recorded, and while Dynamo
is tracing, so that it causes no graph break.
"""

import functools
import sys
import threading
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, _utils
from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import (
    _facts,
    _process,
    _session,
    _trace,
    _watch_collectives,
    _watch_compiled,
    _watch_deepspeed,
    _watch_gpu,
    _watch_kernels,
)
from ._hook import Phase, Role
from ._patching import Function, hide_from_dynamo, hide_members_from_dynamo, replace

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class _Progress(threading.local):
    # The outermost optimizer step under way: the id of its frame, and the hook's scope depth.
    stepping: tuple[int, int] | None = None


_progress = _Progress()


def _watch_module_call(call: Function) -> Function:
    def _call_impl(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return call(self, *args, **kwargs)
        session = _session.listening or _process.wake()
        if session is None or session is not _session.listening:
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


def _watch_backward(run: Function) -> Function:
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        session = None if is_dynamo_compiling() else _session.listening
        if session is None:
            return run(roots, *args, **kwargs)
        # Reentrant checkpointing calls backward from inside backward, on tensors that are no losses.
        is_outermost = torch._C._current_graph_task_id() == -1
        accumulates = kwargs.get("accumulate_grad", True)
        if is_outermost and accumulates:
            session.safely(session.trace.mark_all, Role.LOSS, "", roots)
        depth = session.hook.enter(Phase.BACKWARD, 0)
        try:
            gradients = run(roots, *args, **kwargs)
            if is_outermost and not accumulates and not session.has_optimizer:
                session.safely(session.trace.mark_all, Role.LEAF_GRADIENT, "", gradients)
            return gradients
        finally:
            session.hook.leave(depth)

    return run_backward


def _watch_loading(load: Function, makes_iterator: bool) -> Function:
    def loading(self: Any) -> Any:
        session = None if is_dynamo_compiling() else _session.current
        if session is None:
            return load(self)
        number = session.loader_number(self)
        depth = session.hook.enter(Phase.DATA, number)
        try:
            result = load(self)
            if makes_iterator:
                session.adopt_iterator(result, number)
            return result
        finally:
            session.hook.leave(depth)

    return loading


def _watch_worker(work: Function) -> Function:
    def worker_loop(*args: Any, **kwargs: Any) -> Any:
        _process.retire()
        return work(*args, **kwargs)

    return worker_loop


def _watch_reseeding(reseed: Function, name: str) -> Function:
    def reseeding(*args: Any, **kwargs: Any) -> Any:
        result = reseed(*args, **kwargs)
        if not is_dynamo_compiling() and (session := _session.following):
            session.hook.reseeded(session.trace.id_of(f"torch.{name}"))
        return result

    return reseeding


def _watch_joining(join: Function) -> Function:
    def joining(*args: Any, **kwargs: Any) -> Any:
        result = join(*args, **kwargs)
        if session := _session.current or _process.wake():
            session.safely(_facts.note_ranks, session.trace)
        return result

    return joining


def _notice(module: Module, *_: object) -> None:
    if not is_dynamo_compiling() and (session := _session.current):
        session.models.notice(module)


def _notice_owner(module: Module, *_: object) -> None:
    if not is_dynamo_compiling() and (session := _session.current):
        session.models.notice_owner(module)


def _watch_unpickling(set_state: Function) -> Function:
    def restore(self: Module, state: Any) -> None:
        set_state(self, state)
        _notice(self)

    return restore


def _is_inside(step: FrameType, wanted: int) -> bool:
    """Any new frame may have the id of one that an exception ended, so it must be a step's too."""
    frame = step.f_back
    while frame is not None and (id(frame) != wanted or frame.f_code is not step.f_code):
        frame = frame.f_back
    return frame is not None


def _watch_closure(closure: Function, optimizer: Any) -> Function:
    """Lightning and LBFGS run the forward and backward passes in it. Only then are there gradients."""
    has_run = False

    @functools.wraps(closure)
    def evaluating(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        if is_dynamo_compiling() or _progress.stepping is None or (session := _session.listening) is None:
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


def _with_closure_watched(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
    """The arguments of `step` begin with the optimizer."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not isinstance(closure, (FunctionType, MethodType, functools.partial)):
        return None
    watched = _watch_closure(closure, args[0])
    return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": watched})


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
    """An optimizer that wraps another, or calls its base class, makes one step and not two."""
    if is_dynamo_compiling() or (session := _session.current) is None or _watch_deepspeed.is_configuring:
        return None
    caller = sys._getframe(1)
    if _progress.stepping is not None:
        if _is_inside(caller, _progress.stepping[0]):
            return None
        # That step ended by an exception.
        session.hook.leave(_progress.stepping[1])
    session.has_optimizer = True
    _progress.stepping = id(caller), session.hook.enter(Phase.OPTIMIZER, 0)
    if not _session.listening:
        return None
    call = _with_closure_watched(args, kwargs)
    session.safely(session.models.before_step, optimizer, has_gradients=call is None)
    return call


def _after_step(optimizer: Any, _args: object, _kwargs: object) -> None:
    if is_dynamo_compiling() or _progress.stepping is None or _progress.stepping[0] != id(sys._getframe(1)):
        return
    depth, _progress.stepping = _progress.stepping[1], None
    if session := _session.current:
        if session.models.masters is None:
            session.safely(session.end_step, optimizer)
        session.hook.leave(depth)


@functools.cache
def install() -> None:
    for module in (_process, _session, _trace, _watch_collectives, _watch_gpu, sys.modules[__name__]):
        hide_members_from_dynamo(module)
    _process.watch_process()
    _watch_deepspeed.install()
    replace(_watch_module_call, "_call_impl", Module)
    replace(_watch_unpickling, "__setstate__", Module)
    replace(_watch_backward, "_engine_run_backward", torch.autograd, torch.autograd.graph)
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
    torch.nn.modules.module.register_module_module_registration_hook(_notice)
    torch.nn.modules.module.register_module_parameter_registration_hook(_notice_owner)
    torch.nn.modules.module.register_module_buffer_registration_hook(_notice_owner)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    # This frame calls those two, and computes nothing. If it were compiled, steps would go uncounted.
    hide_from_dynamo(torch.optim.Optimizer.profile_hook_step(install), with_callees=False)
    _watch_compiled.install()
    _watch_kernels.install()
    if torch.version.cuda:
        _watch_gpu.install()
    if torch.distributed.is_available():
        replace(_watch_joining, "init_process_group", torch.distributed.distributed_c10d, torch.distributed)
        if hasattr(torch.distributed.distributed_c10d, "_new_group_with_tag"):
            replace(_watch_joining, "_new_group_with_tag", torch.distributed.distributed_c10d)
        _watch_collectives.install()
