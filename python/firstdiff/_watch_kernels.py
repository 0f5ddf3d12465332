"""Makes an op of each call that would pass PyTorch's callback by: Triton kernels, C++ extensions and custom ops."""

import functools
import gc
import importlib.machinery
import inspect
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from . import _kernels, _session
from ._imports import apply_patch, when_imported
from ._kernels import Argument, Kernel, Use, hash_code, run_as_op
from ._patching import Function, hide_members_from_dynamo, replace

_PYBIND_SIGNATURE = re.compile(r"\w+\((.*torch\.Tensor.*)\) -> ")
_PYBIND_PARAMETER = re.compile(r"(\w+): ")
_LAUNCH_OPTIONS = ("grid", "warmup")


def _arguments(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Argument]:
    """Nothing says which tensors such a call writes, so each is fingerprinted before it and after it."""
    numbered = (f"arg{number}" for number in itertools.count(len(names)))
    for name, value in (*zip(itertools.chain(names, numbered), args, strict=False), *sorted(kwargs.items())):
        yield name, Use.UPDATES, value


@functools.lru_cache(maxsize=1024)
def _triton_kernel(function: Function) -> Kernel:
    try:
        code = hash_code(inspect.getsource(function))
    except (OSError, TypeError):
        code = ""
    return Kernel(f"triton::{function.__name__}", code)


def _watch_triton(run: Function) -> Function:
    def running(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _session.following is None or kwargs.get("warmup"):
            return run(self, *args, **kwargs)
        function = self
        while hasattr(function, "fn"):
            function = function.fn
        given = {name: value for name, value in kwargs.items() if name not in _LAUNCH_OPTIONS}
        launch = functools.partial(run, self, *args, **kwargs)
        if not inspect.isfunction(function):
            return launch()
        return run_as_op(_triton_kernel(function), _arguments(self.arg_names, args, given), launch)

    return running


def _patch_triton(class_name: str, module: ModuleType) -> None:
    replace(_watch_triton, "run", getattr(module, class_name))


class _ExtensionFunction:
    """No plain function, since that would become a method where a class holds it, and the original does not."""

    def __init__(self, module: str, name: str, function: Function, parameters: Sequence[str]) -> None:
        functools.update_wrapper(self, function)
        self.__module__ = module
        self._name = name
        self._function = function
        self._kernel = Kernel(f"{module}::{name}")
        self._parameters = parameters

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _session.following is None:
            return self._function(*args, **kwargs)
        call = functools.partial(self._function, *args, **kwargs)
        return run_as_op(self._kernel, _arguments(self._parameters, args, kwargs), call)

    def __reduce__(self) -> str:
        return self._name


def _patch_extension(module: ModuleType) -> None:
    """pybind11 puts a function's signature in its docstring, which tells those that take tensors."""
    if module.__name__.partition(".")[0] in ("torch", "functorch"):
        return
    for name, function in list(vars(module).items()):
        if type(function) is BuiltinFunctionType and (signature := _PYBIND_SIGNATURE.search(function.__doc__ or "")):
            parameters = _PYBIND_PARAMETER.findall(signature[1])
            setattr(module, name, _ExtensionFunction(module.__name__, name, function, parameters))


def _watch_extension_loading(execute: Function) -> Function:
    def executing(loader: Any, module: Any) -> None:
        execute(loader, module)
        if isinstance(module, ModuleType):
            apply_patch(_patch_extension, module)

    return executing


def _watch_extensions() -> None:
    loader = importlib.machinery.ExtensionFileLoader
    replace(_watch_extension_loading, "exec_module", loader)
    # One that cpp_extension.load made is not in sys.modules.
    for module in gc.get_objects():
        if type(module) is ModuleType and isinstance(vars(module).get("__loader__"), loader):
            apply_patch(_patch_extension, module)


def _keep_dispatching(enable: Function) -> Function:
    def enabling(op: Any, enabled: bool = True) -> None:
        enable(op, False)

    return enabling


def _dispatch_custom_ops(module: ModuleType) -> None:
    """From 2.14 a custom op takes a short cut around the dispatcher, to the same kernel."""
    if hasattr(torch._ops.OpOverload, "_enable_pyobj_dispatch"):
        replace(_keep_dispatching, "_enable_pyobj_dispatch", torch._ops.OpOverload)
        for definition in list(module.OPDEFS.values()):
            definition._opoverload._enable_pyobj_dispatch(False)


def install() -> None:
    hide_members_from_dynamo(_kernels)
    hide_members_from_dynamo(sys.modules[__name__])
    # An autotuner's trial runs vary in number, and lie inside its op.
    for module, class_name in (
        ("jit", "JITFunction"),
        ("autotuner", "Autotuner"),
        ("interpreter", "InterpretedFunction"),
    ):
        when_imported(f"triton.runtime.{module}", functools.partial(_patch_triton, class_name))
    when_imported("torch._library.custom_ops", _dispatch_custom_ops)
    _watch_extensions()
