"""Watches the ways from Python to a tensor's memory that pass no op. src/record/reuse.h says why.

Whatever gives out an address ends in one of a few builtins: a storage's methods need `untyped_storage`, `__array__`
calls `numpy`, and Triton and `__cuda_array_interface__` call `data_ptr`. Where a way cannot be watched, no fingerprint
is reused.
"""

import ctypes
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch

from .._patching import when_imported
from . import bindings

_TENSOR_METHODS = ("data_ptr", "const_data_ptr", "untyped_storage", "numpy", "apply_", "map_", "map2_")
_FUNCTIONS = ("_to_dlpack", "_to_dlpack_versioned", "_data_address", "_storage_address")
# These write without the dispatcher: a process group's backend, if it is called directly, and torch.cuda.nccl.
_COLLECTIVES = ("all", "broadcast", "gather", "recv", "reduce", "scatter")
# How many pointers lie between an object's header and its PyMethodDef.
_DEFINITION_FIELDS = {BuiltinFunctionType: 0, MethodDescriptorType: 3}


def _builtins() -> Iterator[Any]:
    native: Any = torch._C
    yield from (getattr(native.TensorBase, name) for name in _TENSOR_METHODS if hasattr(native.TensorBase, name))
    yield from (value for name, value in vars(native).items() if name in _FUNCTIONS or name.startswith("_nccl_"))
    yield native._autograd._enable_record_function
    if torch.distributed.is_available():
        for backend in (native._distributed_c10d.Backend, *native._distributed_c10d.Backend.__subclasses__()):
            names = [name for name in vars(backend) if name.lstrip("_").startswith(_COLLECTIVES)]
            yield from (method.__func__ for name in names if hasattr(method := vars(backend)[name], "__func__"))


def _watch(builtin: Any) -> bool:
    fields = next((count for kind, count in _DEFINITION_FIELDS.items() if isinstance(builtin, kind)), None)
    if fields is None or sys.implementation.name != "cpython":
        return False
    place = id(builtin) + object.__basicsize__ + fields * ctypes.sizeof(ctypes.c_void_p)
    return bool(bindings.load().watch_builtin(ctypes.c_void_p.from_address(place), builtin.__name__.encode()))


def stop_trusting(*_: object) -> None:
    bindings.load().stop_trusting()


def install() -> None:
    try:
        is_watched = all(map(_watch, _builtins()))
    except AttributeError:
        is_watched = False
    if not is_watched:
        stop_trusting()
    # It takes addresses through DLPack's table of C functions.
    when_imported("tvm_ffi", stop_trusting)
