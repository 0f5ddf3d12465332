"""Records, as one op, a call that computes on tensors without passing PyTorch's dispatcher.

`run_as_op` fingerprints the call's tensors before and after it; hook/kernels.cpp has the other side. This file applies
it to the functions of C++ extensions, and the adapters apply it to Triton's and Inductor's kernels.
"""

import contextlib
import ctypes
import enum
import functools
import gc
import hashlib
import importlib.machinery
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._adapters.wrappers import is_wrapper
from .._patching import Function, apply_patch, hide_members_from_dynamo, replace, when_imported
from . import exposure, sessions
from .bindings import encode
from .trace import Trace

_DEEPEST_NESTING = 3
_PYBIND_SIGNATURE = re.compile(r"\w+\((.*)\) -> ")
# hook/ops.cpp has the same rule for custom ops. Only bytes count: a workspace of numbers may carry partial sums.
_WORKSPACE = re.compile("workspace|scratch")
# A model's or an optimizer's tensors are not what a call on it computes with.
_NOT_LOOKED_INTO = (type, ModuleType, FunctionType, enum.Enum, torch.nn.Module, torch.optim.Optimizer)
_PYBIND_PARAMETER = re.compile(r"(\w+): ")


class Use(enum.IntEnum):
    READS = 0
    UPDATES = 1  # it may be read, and may be written
    FILLS = 2  # it is written, though perhaps not all of it
    BORROWS = 4  # it is a workspace, whose contents mean nothing before or after


class _Scalar(enum.IntEnum):
    INTEGER = 5
    REAL = 6
    FLAG = 7
    TEXT = 8


class _Operand(ctypes.Structure):
    _fields_ = (
        ("slot", ctypes.c_uint32),
        ("kind", ctypes.c_uint32),
        ("integer", ctypes.c_int64),
        ("real", ctypes.c_double),
    )


Argument = tuple[str, Use, Any]
_Fields = tuple[int, int, int, float]


@dataclass(frozen=True)
class Kernel:
    name: str
    code: str = ""  # a hash of its source, if that is known
    constants: tuple[float, ...] = ()  # the numbers in its source
    form: str = ""  # a hash of its source without any number: kernels that share it take their tensors alike
    # A result that lies in an input's memory was written there, and is not just a view of the input.
    reuses_inputs: bool = False


@functools.lru_cache(maxsize=1024)
def hash_code(source: str) -> str:
    return hashlib.sha256(encode(source)).hexdigest()[:8]


def _members(value: Any) -> list[Any]:
    """It runs none of the value's own code."""
    kind = type(value)
    if issubclass(kind, dict):
        return list(dict.values(value))
    if issubclass(kind, (list, tuple)):
        return list((list if issubclass(kind, list) else tuple).__iter__(value))
    if issubclass(kind, _NOT_LOOKED_INTO):
        return []
    named: dict[object, Any] = {}
    descriptor = next((vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)), None)
    if type(descriptor) in (GetSetDescriptorType, MemberDescriptorType):
        with contextlib.suppress(AttributeError, TypeError):
            named.update(object.__getattribute__(value, "__dict__"))
    for base in kind.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    named[name] = slot.__get__(value)
    return [named[name] for name in sorted(named, key=str)]


def _collect_tensors(value: Any, depth: int, seen: set[int], found: list[torch.Tensor]) -> None:
    if type(value) in (type(None), bool, int, float, str) or id(value) in seen:
        return
    seen.add(id(value))
    is_tensor, count = issubclass(type(value), torch.Tensor), len(found)
    if depth <= _DEEPEST_NESTING and (not is_tensor or is_wrapper(value)):
        for member in _members(value):
            _collect_tensors(member, depth + 1, seen, found)
    if is_tensor and len(found) == count:
        found.append(value)


def tensors_inside(value: Any) -> list[torch.Tensor]:
    """The plain tensors in containers and attributes, such as the bytes and scales of an FP8 tensor, each once.

    A wrapper in which there are none comes as itself, so that it counts as unreadable.
    """
    found: list[torch.Tensor] = []
    _collect_tensors(value, 0, set(), found)
    return found


def _fields_of(trace: Trace, slot: int, use: Use, value: Any, depth: int = 0) -> Iterator[_Fields]:
    kind = type(value)
    if issubclass(kind, torch.Tensor) and not is_wrapper(value):
        yield slot, Use.UPDATES if use == Use.BORROWS and value.dtype != torch.uint8 else use, value._cdata, 0
    elif kind is bool:
        yield slot, _Scalar.FLAG, value, 0
    elif kind is int:
        yield slot, _Scalar.INTEGER, value, 0
    elif issubclass(kind, float):
        yield slot, _Scalar.REAL, 0, value
    elif kind in (str, torch.dtype):
        yield slot, _Scalar.TEXT, trace.hook.text(encode(str(value).removeprefix("torch."))), 0
    elif issubclass(kind, (list, tuple)) and depth < _DEEPEST_NESTING:
        for part in value:
            yield from _fields_of(trace, slot, use, part, depth + 1)
    elif value is not None:
        yield from ((slot, min(use, Use.UPDATES), tensor._cdata, 0) for tensor in tensors_inside(value))


def _pack(fields: Sequence[_Fields]) -> tuple[object, int]:
    return (_Operand * len(fields))(*itertools.starmap(_Operand, fields)), len(fields)


def _begin(session: sessions.Session, kernel: Kernel, arguments: Iterable[Argument], began: list[bool]) -> None:
    trace = session.trace
    built_in = [("constants", Use.READS, kernel.constants), ("code", Use.READS, kernel.code)] if kernel.code else []
    slots = [*built_in, *arguments]
    fields = [field for slot, (_, use, value) in enumerate(slots) for field in _fields_of(trace, slot, use, value)]
    names = trace.id_of(",".join(name for name, _, _ in slots))
    began.append(session.hook.kernel_begin(trace.id_of(kernel.name), trace.id_of(kernel.form), names, *_pack(fields)))


def _end(session: sessions.Session, kernel: Kernel, result: Any) -> None:
    fields = [field for field in _fields_of(session.trace, 0, Use.READS, result) if field[1] == Use.READS]
    session.hook.kernel_end(*_pack(fields), kernel.reuses_inputs)


def run_as_op(kernel: Kernel, arguments: Iterable[Argument], call: Callable[[], Any]) -> Any:
    """Calls `call`. The ops and kernels inside it are not recorded."""
    session = sessions.recording
    began: list[bool] = []
    if session is not None:
        session.safely(_begin, session, kernel, arguments, began)
    if session is None or not any(began):
        return call()
    result = None
    try:
        result = call()
        return result
    finally:
        session.safely(_end, session, kernel, result)


def record_tuning(trace: Trace, kernel: Kernel, case: str, config: Any) -> None:
    """`config` is the `triton.Config` that an autotuner has chosen, for one of the kernel's cases."""
    numbers = {name: getattr(config, name, None) for name in ("num_warps", "num_stages", "num_ctas")}
    choice = {**getattr(config, "kwargs", {}), **numbers}
    trace.fact(f"tuning.{kernel.name} {case}", " ".join(f"{name}={value}" for name, value in choice.items()))


def opaque_arguments(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Argument]:
    """Nothing says which tensors such a call writes, so each is fingerprinted before it and after it."""
    numbered = (f"arg{number}" for number in itertools.count(len(names)))
    for name, value in (*zip(itertools.chain(names, numbered), args, strict=False), *sorted(kwargs.items())):
        yield name, Use.BORROWS if _WORKSPACE.search(name) else Use.UPDATES, value


def _holds_tensors(*values: Any) -> bool:
    return any(issubclass(type(value), torch.Tensor) for value in values) or any(map(tensors_inside, values))


class _ExtensionFunction:
    """An object, since a Python function would bind `self` when a class holds it, which the builtin does not."""

    def __init__(self, module: str, name: str, function: Function, parameters: Sequence[str]) -> None:
        functools.update_wrapper(self, function)
        self.__module__ = module
        self._name = name
        self._function = function
        self._kernel = Kernel(f"{module}::{name}")
        self._parameters = parameters

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (session := sessions.recording_ops) is None:
            return self._function(*args, **kwargs)
        if not _holds_tensors(*args, *kwargs.values()):
            # It may still reach one: in a module, say, or as the result of an op that it calls.
            with session.trace.untrusted():
                return self._function(*args, **kwargs)
        call = functools.partial(self._function, *args, **kwargs)
        return run_as_op(self._kernel, opaque_arguments(self._parameters, args, kwargs), call)

    def __reduce__(self) -> str:
        return self._name


def _links_to_torch(module: ModuleType) -> bool:
    """A symbol is sought in a library's dependencies too."""
    try:
        return hasattr(ctypes.CDLL(vars(module)["__file__"], os.RTLD_NOLOAD), "aoti_torch_dtype_float32")
    except (KeyError, OSError, TypeError):
        return False


def _patch_functions(module: ModuleType, takes_any_value: bool) -> bool:
    """pybind11 puts a function's signature in its docstring, where a tensor may be called an `object`.

    Returns whether nothing else in the module can be called, such as a class's methods.
    """
    is_whole = True
    for name, member in list(vars(module).items()):
        signatures = _PYBIND_SIGNATURE.findall(member.__doc__ or "") if type(member) is BuiltinFunctionType else []
        if type(member) is ModuleType and member.__name__ == f"{module.__name__}.{name}":
            is_whole &= _patch_functions(member, takes_any_value)
        elif any(takes_any_value or "torch.Tensor" in signature for signature in signatures):
            # Which of several overloads a call takes is not known.
            parameters = _PYBIND_PARAMETER.findall(signatures[0]) if len(signatures) == 1 else []
            setattr(module, name, _ExtensionFunction(module.__name__, name, member, parameters))
        elif callable(member) and type(member) is not _ExtensionFunction:
            is_whole = False
    return is_whole


def _patch_extension(module: ModuleType, is_new: bool = True) -> None:
    """The job may have imported an older one's functions by name, and then calls them unwrapped."""
    if module.__name__.partition(".")[0] not in ("torch", "functorch"):
        takes_tensors = _links_to_torch(module)
        if not (_patch_functions(module, takes_tensors) and is_new) and takes_tensors:
            exposure.stop_trusting()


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
            apply_patch(functools.partial(_patch_extension, is_new=False), module)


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


def keep_custom_ops_dispatched() -> None:
    when_imported("torch._library.custom_ops", _dispatch_custom_ops)


def install() -> None:
    hide_members_from_dynamo(sys.modules[__name__])
    keep_custom_ops_dispatched()
    _watch_extensions()
