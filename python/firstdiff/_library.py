"""Loads the C library that the package holds."""

import ctypes
import functools
from pathlib import Path

PACKAGE = Path(__file__).parent
LIBRARY = PACKAGE / "lib" / "libfirstdiff.so"


class Message(ctypes.Structure):
    """An fd_error."""

    _fields_ = (("text", ctypes.c_char * 1024),)

    def __str__(self) -> str:
        return bytes(self.text).decode(errors="replace")


@functools.cache
def load() -> ctypes.CDLL:
    return ctypes.CDLL(str(LIBRARY))
