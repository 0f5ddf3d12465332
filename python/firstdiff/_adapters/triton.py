"""Triton: each launch of a kernel that the user wrote becomes an op. Inductor's own are in `inductor.py`."""

import functools
import inspect
import sys
import weakref
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from .._patching import Function, hide_members_from_dynamo, replace, when_imported
from .._record import sessions
from .._record.kernels import Kernel, hash_code, opaque_arguments, record_tuning, run_as_op

_LAUNCH_OPTIONS = ("grid", "warmup")
# How many choices of each autotuner a session has recorded.
_told: weakref.WeakKeyDictionary[sessions.Session, dict[int, int]] = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=1024)
def _triton_kernel(function: Function) -> Kernel:
    try:
        code = hash_code(inspect.getsource(function))
    except (OSError, TypeError):
        code = ""
    return Kernel(f"triton::{function.__name__}", code)


def _record_choices(session: sessions.Session, kernel: Kernel, autotuner: Any) -> None:
    """It chooses once for each value of its key arguments."""
    choices = list(vars(autotuner).get("cache", {}).items())
    told = _told.setdefault(session, {})
    for case, config in choices[told.get(id(autotuner), 0) :]:
        record_tuning(session.trace, kernel, hash_code(str(case)), config)
    told[id(autotuner)] = len(choices)


def _watch_triton(run: Function) -> Function:
    def running(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or sessions.recording_ops is None or kwargs.get("warmup"):
            return run(self, *args, **kwargs)
        function = self
        while hasattr(function, "fn"):
            function = function.fn
        given = {name: value for name, value in kwargs.items() if name not in _LAUNCH_OPTIONS}
        launch = functools.partial(run, self, *args, **kwargs)
        if not inspect.isfunction(function):
            return launch()
        kernel = _triton_kernel(function)
        result = run_as_op(kernel, opaque_arguments(self.arg_names, args, given), launch)
        if "best_config" in vars(self) and (session := sessions.recording_ops):
            session.safely(_record_choices, session, kernel, self)
        return result

    return running


def _patch_triton(class_name: str, module: ModuleType) -> None:
    replace(_watch_triton, "run", getattr(module, class_name))


def install() -> None:
    hide_members_from_dynamo(sys.modules[__name__])
    # An autotuner's trial runs vary in number, and lie inside its op.
    for module, class_name in (
        ("jit", "JITFunction"),
        ("autotuner", "Autotuner"),
        ("interpreter", "InterpretedFunction"),
    ):
        when_imported(f"triton.runtime.{module}", functools.partial(_patch_triton, class_name))
