"""Triton: each launch of a kernel that the user wrote becomes an op. Inductor's own are in `inductor.py`."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from .._patching import Function, hide_members_from_dynamo, replace, when_imported
from .._record import sessions
from .._record.kernels import Kernel, hash_code, opaque_arguments, run_as_op

_LAUNCH_OPTIONS = ("grid", "warmup")


@functools.lru_cache(maxsize=1024)
def _triton_kernel(function: Function) -> Kernel:
    try:
        code = hash_code(inspect.getsource(function))
    except (OSError, TypeError):
        code = ""
    return Kernel(f"triton::{function.__name__}", code)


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
        return run_as_op(_triton_kernel(function), opaque_arguments(self.arg_names, args, given), launch)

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
