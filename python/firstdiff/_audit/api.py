"""Starts the audit in a process of `firstdiff audit`, when it has imported torch."""

import atexit
import functools
import os
import threading
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .. import _events, _reproduce
from .._library import report_problem
from .._patching import Function, hide_from_dynamo, hide_members_from_dynamo, replace
from .._record import kernels
from .._record.api import parse_steps
from . import backward, bridge, isolation, ops, places, session, tensors
from .session import Options, Session

_session: Session | None = None


def _watch_functions(audit: Session) -> None:
    apply = vars(torch.autograd.Function)["apply"].__func__

    @functools.wraps(apply)
    def applying(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (audit.is_thorough and torch.is_grad_enabled()):
            return apply(cls, *args, **kwargs)
        if not backward.is_hand_written(cls):
            return apply(cls, *args, **kwargs)
        return audit.apply_function(cls, functools.partial(apply, cls, *args, **kwargs), args, kwargs)

    torch.autograd.Function.apply = classmethod(hide_from_dynamo(applying, with_callees=False))  # type: ignore[assignment, method-assign]


def _watch_thread(audit: Session, run: Function) -> Function:
    def running(self: threading.Thread) -> None:
        audit.start_thread()
        run(self)

    return running


def _start(options: Options) -> Session:
    for module in (session, backward, bridge, isolation, ops, places, tensors, _reproduce):
        hide_members_from_dynamo(module)
    hide_from_dynamo(Session.apply_function, with_callees=False)
    # If Dynamo compiled PyTorch's wrapper of `step`, steps would go uncounted.
    hide_from_dynamo(torch.optim.Optimizer.profile_hook_step(_start), with_callees=False)
    kernels.keep_custom_ops_dispatched()
    audit = Session(options)
    _events.subscribe(audit)
    _watch_functions(audit)
    replace(functools.partial(_watch_thread, audit), "_bootstrap_inner", threading.Thread)
    atexit.register(audit.finish)
    os.register_at_fork(after_in_child=audit.after_fork)
    return audit


def start_from_environment() -> None:
    global _session
    folder = os.environ["FIRSTDIFF_AUDIT"]
    try:
        steps, rate = parse_steps(os.environ.get("FIRSTDIFF_AUDIT_STEPS")), os.environ.get("FIRSTDIFF_AUDIT_SAMPLE")
        _session = _session or _start(Options(folder, *steps, float(rate or 0)))
    except Exception as error:
        report_problem(folder, f"the job runs unaudited: {error}")
