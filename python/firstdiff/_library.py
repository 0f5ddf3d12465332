"""Loads the C library that the package holds."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path

PACKAGE = Path(__file__).parent
LIBRARY = PACKAGE / "lib" / "libfirstdiff.so"
Dims = ctypes.POINTER(ctypes.c_int64)


class Message(ctypes.Structure):
    """An fd_error."""

    _fields_ = (("text", ctypes.c_char * 1024),)

    def __str__(self) -> str:
        return bytes(self.text).decode(errors="replace")


def as_dims(values: Sequence[int] | None) -> "ctypes.Array[ctypes.c_int64] | None":
    return None if values is None else (ctypes.c_int64 * len(values))(*values)


@functools.cache
def load() -> ctypes.CDLL:
    return ctypes.CDLL(str(LIBRARY))
