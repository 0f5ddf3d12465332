"""What an audit calls in C: the functions of hook/audit.cpp, and those of src/analysis/audit/audit.h."""

import contextlib
import ctypes
import enum
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import _library
from .._record import bindings, build

Record = dict[str, Any]
WARNING = 1


class SavedCall(NamedTuple):
    """What `_reproduce.py` needs to do a call again."""

    op: str
    arguments: dict[str, Any]
    results: list[torch.Tensor]
    details: Record  # further members of call.json


class Trait(enum.IntFlag):
    """As fd_audit_trait."""

    HAS_NO_TWIN = 1
    COMMUNICATES = 2
    QUANTIZES = 4
    MULTIPLIES_MATRICES = 8
    CONVERTS = 16
    ALLOCATES = 32
    UNSCALES = 64
    IS_GENERATED = 128


class Unchecked(BaseException):
    """Its argument is a reason that src/report/wording/audit.c knows. The job's `except Exception` must let it by."""


@functools.cache
def traits_of(op: str) -> Trait:
    return Trait(_library.load().fd_audit_traits(bindings.encode(op)))


def suspicion_of(record: Record) -> int:
    """0 if the report will not speak of this measurement, WARNING, or a higher number for each type of finding."""
    return int(_library.load().fd_audit_suspicion(json.dumps(record).encode()))


def is_suspect(record: Record) -> bool:
    """Whether it is worth more work."""
    return suspicion_of(record) > 0


class Hook:
    def __init__(
        self,
        before: Callable[[str, str, str, int, int], bool],
        after: Callable[[], bool],
        mismatch: Callable[[str, str, str], None],
    ) -> None:
        """`before` says if it wants `after`. That says if the hook may do such ops again itself, until a `mismatch`."""
        self.start_thread = bindings.load().start_thread
        library = ctypes.PyDLL(str(build.build_hook()))
        self._callbacks = [ctypes.py_object(each) for each in (before, after, mismatch)]
        library.fd_hook_audit_open(*self._callbacks)
        self.listen, self.mute = library.fd_hook_audit_listen, library.fd_hook_audit_mute
        self.listen.argtypes = (ctypes.c_double, ctypes.c_bool)
        self.agreeing_repeats = library.fd_hook_audit_agreeing_repeats
        self.collectives = library.fd_hook_audit_collectives
        self.compiled_regions = library.fd_hook_audit_compiled_regions
        self.agreeing_repeats.restype = self.collectives.restype = self.compiled_regions.restype = ctypes.c_uint64
        self._values = torch.ops.firstdiff_audit.values.default

    def values(self) -> list[Any]:
        """The op's arguments in `before`, its results in `after`, and `Repeat::evidence` in `mismatch`."""
        try:
            return list(self._values())
        except RuntimeError:
            raise Unchecked("layout") from None

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        self.mute(1)
        try:
            yield
        finally:
            self.mute(-1)
