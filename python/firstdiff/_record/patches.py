"""Tells the session what PyTorch's callbacks cannot: module calls, loaders, reseeds, backward passes and steps.

The last two come from `_events.py`. The patches are put in once and stay. Each passes straight through while nothing
is being recorded, and while Dynamo is tracing, so that it causes no graph break.
"""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.data import DataLoader, _utils
from torch.utils.data.dataloader import _BaseDataLoaderIter

from .. import _adapters, _events
from .._adapters import inductor, triton, wrappers
from .._adapters.layout import FrameworkStep
from .._events import Backward, StepArguments
from .._patching import Function, hide_from_dynamo, hide_members_from_dynamo, replace, when_imported
from .._report import Error
from . import collectives, cuda, exposure, facts, generators, graphs, kernels, results, sessions, steps, trace
from .bindings import Phase, Role


@dataclass
class _Stepping:
    """The outermost call of an optimizer's `step` that is under way."""

    frame_id: int
    depth: int  # the hook's scope depth before it
    call: steps.Call | None = None
    has_unwatched_closure: bool = False
    is_pytorchs_own: bool = False


class _Progress(threading.local):
    interruption: BaseException | None = None  # raised while a module was being freed
    stepping: _Stepping | None = None
    calls = 0  # of `step`, so far


_progress = _Progress()
_has_function_mode = torch._C._is_torch_function_mode_enabled
_finalizers: weakref.WeakSet[Function] = weakref.WeakSet()


def _watch_module_call(call: Function) -> Function:
    def _call_impl(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return call(self, *args, **kwargs)
        if (interruption := _progress.interruption) is not None:
            _progress.interruption = None
            raise interruption
        session = sessions.current or sessions.resume_after_fork()
        if session is not None and session.updates.expects_model_call:
            session.safely(session.updates.before_model_call)
        if session is None or session is not sessions.recording:
            if session is not None and session.awaits_gpu:
                session.safely(cuda.start_gpus, session)
            return call(self, *args, **kwargs)
        # A signal's handler may raise an error before the depth is known. No scope must stay open for good.
        depth, has_left = 0, False
        try:
            depth, is_model = divmod(session.enter_module(self), 2)
            if is_model:
                session.safely(session.begin_training)
                if (stepping := _progress.stepping) and stepping.has_unwatched_closure:
                    # The closure has begun. The optimizer's own phase comes back after the backward pass.
                    depth = stepping.depth
                session.safely(session.trace.mark_all, Role.MODEL_INPUT, "", (args, kwargs))
            output = call(self, *args, **kwargs)
            # Most outputs are one plain tensor, which takes a single call. A mode would see us ask for `_cdata`.
            if type(output) is torch.Tensor and not _has_function_mode():
                has_left = session.hook.leave_module(2 * depth + is_model, output._cdata)
            if not has_left:
                role = Role.MODEL_OUTPUT if is_model else Role.MODULE_OUTPUT
                session.safely(session.trace.mark_all, role, "", output)
            return output
        finally:
            if not has_left:
                session.hook.leave(depth)

    return _call_impl


def _watch_loading(load: Function, makes_iterator: bool) -> Function:
    def loading(self: Any) -> Any:
        session = None if is_dynamo_compiling() else sessions.current
        if session is None:
            return load(self)
        session.safely(session.updates.stop_waiting)
        number = session.loader_number(self)
        depth = session.hook.enter(Phase.DATA, number)
        try:
            result = load(self)
            if makes_iterator:
                session.number_iterator(result, number)
            elif session is sessions.recording_ops and "_pin_memory_thread" in vars(self):
                session.safely(cuda.record_pinned_batch, session, result)
            return result
        finally:
            session.hook.leave(depth)

    return loading


def _watch_worker(work: Function) -> Function:
    def worker_loop(*args: Any, **kwargs: Any) -> Any:
        sessions.discard_in_worker()
        return work(*args, **kwargs)

    return worker_loop


def _watch_thread(run: Function) -> Function:
    def running(self: threading.Thread) -> None:
        if session := sessions.current:
            session.hook.start_thread()
        run(self)

    return running


def _watch_joining(join: Function) -> Function:
    def joining(*args: Any, **kwargs: Any) -> Any:
        result = join(*args, **kwargs)
        if session := sessions.after_joining():
            session.safely(facts.record_ranks, session.trace)
        return result

    return joining


def _add_module(module: Module, *_: object) -> None:
    if not is_dynamo_compiling() and (session := sessions.current):
        session.models.add_module(module)


def _add_owner(module: Module, *_: object) -> None:
    if not is_dynamo_compiling():
        _watch_finalizer(type(module))
        if session := sessions.current:
            session.models.add_owner(module)


def _watch_unpickling(set_state: Function) -> Function:
    def restore(self: Module, state: Any) -> None:
        set_state(self, state)
        _add_owner(self)
        _add_module(self)

    return restore


def _watch_optimizer(patch_step: Function) -> Function:
    """PyTorch calls it for an optimizer that is new, copied, or loading a state."""

    def patching(self: Any) -> None:
        patch_step(self)
        if not is_dynamo_compiling() and (session := sessions.current):
            session.safely(session.updates.add_optimizer, self)

    return patching


def _mark_freed(module: Module) -> None:
    if session := sessions.recording:
        try:
            session.safely(session.results.mark_freed_module, module)
        except BaseException as error:
            # It is a signal handler's. Python would print and drop it here, so the next module call raises it.
            _progress.interruption = error.with_traceback(None)


def _watch_freeing(finalize: Function) -> Function:
    """For `__del__`. A weak reference would tell us too late, and a strong one would keep the job's memory."""
    # An exiting interpreter empties this module's globals.
    is_exiting = sys.is_finalizing

    def freeing(self: Any) -> None:
        if not is_exiting() and isinstance(self, Module):
            _mark_freed(self)
        finalize(self)

    _finalizers.add(freeing)
    return freeing


def _finalize_bases(module: Module, base: type[Module] = Module) -> None:
    if finalize := getattr(super(base, module), "__del__", None):
        finalize()


def _watch_finalizer(kind: Any) -> None:
    """A class's own `__del__` does not call ours, since PyTorch's modules have none."""
    if isinstance(finalize := kind.__del__, FunctionType) and finalize not in _finalizers:
        replace(_watch_freeing, "__del__", next(base for base in kind.__mro__ if "__del__" in vars(base)))


def _mark_saved(value: object) -> None:
    if session := sessions.recording:
        session.safely(session.results.mark_saved, value)


def _mark_unless_part(value: object, caller: FrameType | None) -> None:
    """A distributed checkpoint saves pieces that are marked already."""
    if caller is None or not caller.f_globals.get("__name__", "").startswith("torch.distributed."):
        _mark_saved(value)


def _watch_flattening(flatten: Function) -> Function:
    def flattening(value: Any, *args: Any, **kwargs: Any) -> Any:
        # Its caller is the public function.
        _mark_unless_part(value, sys._getframe(1).f_back)
        return flatten(value, *args, **kwargs)

    return flattening


def _watch_gathering(gather: Function) -> Function:
    def gathering(*args: Any, **kwargs: Any) -> Any:
        state = gather(*args, **kwargs)
        _mark_saved(state)
        return state

    return gathering


def _watch_safetensors(module: ModuleType) -> None:
    for name in {"_flatten", "_flatten_as_ptr"} & vars(module).keys():
        replace(_watch_flattening, name, module)


def _install_results() -> None:
    """It patches the functions behind the public ones, which the job may have imported by name already."""
    Module.__del__ = _finalize_bases  # type: ignore[attr-defined]
    kinds: list[type] = [Module]
    for kind in kinds:
        _watch_finalizer(kind)
        kinds += type.__subclasses__(kind)
    when_imported("safetensors.torch", _watch_safetensors)
    when_imported(
        "torch.distributed.checkpoint.state_dict_saver",
        functools.partial(replace, _watch_gathering, "_stateful_to_state_dict"),
    )


def _is_inside(step: FrameType, outer_id: int) -> bool:
    """Whether a caller of this step is the step whose frame has that id. Ids are reused, so its code must match too."""
    frame = step.f_back
    while frame is not None and (id(frame) != outer_id or frame.f_code is not step.f_code):
        frame = frame.f_back
    return frame is not None


def _mark_owed_gradients(session: sessions.Session, call: steps.Call | None) -> None:
    if call is not None and call.owes_gradients and sessions.recording:
        call.owes_gradients = False
        session.models.mark_gradients(call.optimizer)


def _watch_closure(closure: Function, stepping: _Stepping) -> Function:
    """Lightning and LBFGS run forward and backward in the closure of `step`, so gradients exist only after it."""

    def evaluating() -> Any:
        if is_dynamo_compiling() or (session := sessions.current) is None:
            return closure()
        session.hook.leave(stepping.depth)
        try:
            loss = closure()
        finally:
            session.hook.enter(Phase.OPTIMIZER, 0)
        session.safely(_mark_owed_gradients, session, stepping.call)
        session.hook.begin_update()
        return loss

    return hide_from_dynamo(evaluating, with_callees=False)


def _only_calls_closure(optimizer: Any) -> bool:
    """Whether nothing but PyTorch's own code would see a wrapper in the closure's place. One hook of each is ours."""
    return (
        inspect.unwrap(type(optimizer).step).__module__.startswith("torch.optim.")
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and len(_global_optimizer_pre_hooks) == len(_global_optimizer_post_hooks) == 1
    )


def _is_pytorchs_own(optimizer: Any) -> bool:
    """Whether its step runs no code of the job's, but for the closure."""
    function = type(optimizer).step
    # A decorator's wrapper takes the module's name from what it wraps, but keeps its own globals.
    while getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."):
        function = getattr(function, "__wrapped__", None)
    return function is None and type(optimizer).__module__.startswith("torch.optim.") and _only_calls_closure(optimizer)


def _begin_call(session: sessions.Session, stepping: _Stepping, optimizer: Any, closure: Any) -> None:
    stepping.call = session.updates.begin_call(optimizer, callable(closure))
    stepping.has_unwatched_closure = callable(closure) and not _only_calls_closure(optimizer)
    stepping.is_pytorchs_own = _is_pytorchs_own(optimizer)
    if stepping.is_pytorchs_own:
        session.hook.begin_update()


def _end_call(session: sessions.Session, call: steps.Call) -> None:
    try:
        _mark_owed_gradients(session, call)
    finally:
        session.updates.end_call(call)


def _begin_framework_step(session: sessions.Session, step: FrameworkStep) -> None:
    for key, value in step.settings():
        session.trace.fact(f"setting.{key}", value)
    session.models.before_framework_step(step.optimizers(), step.masters())


class _Recorder(_events.Subscriber):
    def run_backward(self, backward: Backward, run: Callable[[], Any]) -> Any:
        if graphs.is_capturing() and backward.is_outermost and backward.accumulates:
            graphs.note_backward(backward.roots)
        if (session := sessions.current) is None or graphs.is_capturing():
            return run()
        if backward.is_outermost:
            session.safely(session.updates.before_backward, backward.accumulates)
        gradients = self._record_backward(session, backward, run) if sessions.recording else run()
        if backward.is_outermost:
            session.safely(session.updates.after_backward)
        return gradients

    def _record_backward(self, session: sessions.Session, backward: Backward, run: Callable[[], Any]) -> Any:
        if backward.is_outermost and backward.accumulates:
            session.safely(session.trace.mark_all, Role.LOSS, "", backward.roots)
        depth = 0
        try:
            depth = session.hook.enter(Phase.BACKWARD, 0)
            gradients = run()
            if backward.is_outermost and not backward.accumulates and not session.has_optimizer:
                session.safely(session.trace.mark_all, Role.LEAF_GRADIENT, "", gradients)
            elif not session.has_optimizer and session.hook.met_wrapped_leaf():
                session.safely(session.trace.mark_wrapped_gradients, backward.roots)
            return gradients
        finally:
            session.hook.leave(depth)
            if backward.is_outermost and (stepping := _progress.stepping) and stepping.has_unwatched_closure:
                session.hook.leave(stepping.depth)
                session.hook.enter(Phase.OPTIMIZER, 0)

    def run_scaled_step(self, optimizer: Any, run: Callable[[], Any]) -> Any:
        calls = _progress.calls
        result = run()
        is_skipped = _progress.calls == calls and isinstance(optimizer, torch.optim.Optimizer)
        if is_skipped and (session := sessions.current) and session.models.masters is None:
            session.has_optimizer = True
            session.safely(session.updates.skip_call, optimizer)
        return result

    def run_framework_step(self, step: FrameworkStep, run: Callable[[], Any]) -> Any:
        if (session := sessions.current) is None or graphs.is_capturing():
            return run()
        session.has_optimizer = True
        depth, steps_before = session.hook.enter(Phase.OPTIMIZER, 0), session.steps
        session.models.masters = {}

        def end() -> None:
            if sessions.current is session and session.steps == steps_before:
                session.safely(lambda: session.updates.end_step(*step.optimizers()))

        try:
            if sessions.recording:
                session.safely(_begin_framework_step, session, step)
            result = run()
        except Error:
            # The trace should hold the step at which the guard found a drift.
            end()
            raise
        else:
            end()
            return result
        finally:
            session.models.masters = None
            session.hook.leave(depth)

    def before_step(self, optimizer: Any, arguments: StepArguments, frame: FrameType | None) -> StepArguments | None:
        """An optimizer that wraps another, or calls its base class, makes one call and not two."""
        if frame is None or (session := sessions.current) is None or _adapters.is_allocating_state(frame):
            return None
        _progress.calls += 1
        if graphs.is_capturing():
            graphs.note_step(optimizer)
            return None
        if _progress.stepping is not None:
            if _is_inside(frame, _progress.stepping.frame_id):
                session.updates.add_inner_call(optimizer)
                return None
            # That step ended by an exception.
            session.hook.leave(_progress.stepping.depth)
        session.has_optimizer = True
        stepping = _progress.stepping = _Stepping(id(frame), session.hook.enter(Phase.OPTIMIZER, 0))
        if session.models.masters is not None:
            session.safely(session.mark_call, optimizer, has_gradients=True)
            return None
        args, kwargs = arguments
        closure: Any = args[1] if len(args) > 1 else kwargs.get("closure")
        session.safely(_begin_call, session, stepping, optimizer, closure)
        if stepping.call is None or not callable(closure) or stepping.has_unwatched_closure:
            return None
        watched = _watch_closure(closure, stepping)
        return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": watched})

    def after_step(self, optimizer: Any, frame: FrameType | None) -> None:
        if frame is None or (stepping := _progress.stepping) is None or stepping.frame_id != id(frame):
            return
        _progress.stepping = None
        if session := sessions.current:
            try:
                if stepping.call is not None:
                    session.hook.leave(stepping.depth)
                    session.hook.enter(Phase.OPTIMIZER, 0)
                    if stepping.is_pytorchs_own and not _has_function_mode():
                        session.hook.end_update()
                    session.safely(_end_call, session, stepping.call)
            finally:
                session.hook.leave(stepping.depth)

    def abort_step(self, optimizer: Any) -> None:
        """The trace should hold the step at which the guard found a drift."""
        stepping, _progress.stepping = _progress.stepping, None
        if session := sessions.current:
            session.safely(session.updates.end_step, optimizer)
            if stepping is not None:
                session.hook.leave(stepping.depth)

    def before_save(self, saved: Any, caller: FrameType) -> None:
        _mark_unless_part(saved, caller)

    def muted(self) -> contextlib.AbstractContextManager[object]:
        return sessions.current.trace.muted() if sessions.current else contextlib.nullcontext()


@functools.cache
def install() -> None:
    watchers = (collectives, cuda, generators, graphs, sys.modules[__name__])
    for module in (sessions, steps, trace, results, wrappers, *watchers):
        hide_members_from_dynamo(module)
    hide_from_dynamo(_Recorder._record_backward, with_callees=False)
    sessions.watch_process()
    replace(_watch_module_call, "_call_impl", Module)
    replace(_watch_unpickling, "__setstate__", Module)
    replace(functools.partial(_watch_loading, makes_iterator=True), "__iter__", DataLoader)
    replace(functools.partial(_watch_loading, makes_iterator=False), "__next__", _BaseDataLoaderIter)
    replace(_watch_thread, "_bootstrap_inner", threading.Thread)
    replace(_watch_worker, "_worker_loop", _utils.worker)
    generators.install()
    torch.nn.modules.module.register_module_module_registration_hook(_add_module)
    torch.nn.modules.module.register_module_parameter_registration_hook(_add_owner)
    torch.nn.modules.module.register_module_buffer_registration_hook(_add_owner)
    replace(_watch_optimizer, "_patch_step_function", torch.optim.Optimizer)
    _events.subscribe(_Recorder())
    # PyTorch's wrapper of `step` calls the hooks, and computes nothing. If it were compiled, steps would go uncounted.
    hide_from_dynamo(torch.optim.Optimizer.profile_hook_step(install), with_callees=False)
    _install_results()
    inductor.install()
    triton.install()
    kernels.install()
    exposure.install()
    if torch.version.cuda:
        cuda.install()
    if torch.distributed.is_available():
        replace(_watch_joining, "init_process_group", torch.distributed.distributed_c10d, torch.distributed)
        if hasattr(torch.distributed.distributed_c10d, "_new_group_with_tag"):
            replace(_watch_joining, "_new_group_with_tag", torch.distributed.distributed_c10d)
        collectives.install()
