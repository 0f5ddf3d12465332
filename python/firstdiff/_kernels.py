"""Records a call that computes on tensors without passing PyTorch's dispatcher, as one op.

hook/kernels.cpp has the other side.
"""

import ctypes
import enum
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import _session
from ._hook import encode
from ._trace import Trace

_DEEPEST_NESTING = 3


class Use(enum.IntEnum):
    READS = 0
    UPDATES = 1  # it may be read, and may be written
    FILLS = 2  # it is written, though perhaps not all of it


class _Scalar(enum.IntEnum):
    INTEGER = 3
    REAL = 4
    FLAG = 5
    TEXT = 6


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


def _fields_of(trace: Trace, slot: int, use: Use, value: Any, depth: int = 0) -> Iterator[_Fields]:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        yield slot, use, value._cdata, 0
    elif kind is bool:
        yield slot, _Scalar.FLAG, value, 0
    elif kind is int:
        yield slot, _Scalar.INTEGER, value, 0
    elif issubclass(kind, float):
        yield slot, _Scalar.REAL, 0, value
    elif kind in (str, torch.dtype):
        yield slot, _Scalar.TEXT, trace.id_of(str(value).removeprefix("torch.")), 0
    elif issubclass(kind, (list, tuple)) and depth < _DEEPEST_NESTING:
        for part in value:
            yield from _fields_of(trace, slot, use, part, depth + 1)


def _pack(fields: Sequence[_Fields]) -> tuple[object, int]:
    return (_Operand * len(fields))(*itertools.starmap(_Operand, fields)), len(fields)


def _begin(session: _session.Session, kernel: Kernel, arguments: Iterable[Argument], began: list[bool]) -> None:
    trace = session.trace
    baked = [("constants", Use.READS, kernel.constants), ("code", Use.READS, kernel.code)] if kernel.code else []
    slots = [*baked, *arguments]
    fields = [field for slot, (_, use, value) in enumerate(slots) for field in _fields_of(trace, slot, use, value)]
    names = trace.id_of(",".join(name for name, _, _ in slots))
    began.append(session.hook.kernel_begin(trace.id_of(kernel.name), trace.id_of(kernel.form), names, *_pack(fields)))


def _end(session: _session.Session, kernel: Kernel, result: Any) -> None:
    fields = [field for field in _fields_of(session.trace, 0, Use.READS, result) if field[1] == Use.READS]
    session.hook.kernel_end(*_pack(fields), kernel.reuses_inputs)


def run_as_op(kernel: Kernel, arguments: Iterable[Argument], call: Callable[[], Any]) -> Any:
    """Calls `call`. The ops and kernels inside it are not recorded."""
    session = _session.listening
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
