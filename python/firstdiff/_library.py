"""Loads the C library that the package holds, and reports problems. Nothing here needs torch."""

import contextlib
import ctypes
import functools
import os
import sys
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


def warn(sentence: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"firstdiff: warning: {sentence}", file=sys.stderr, flush=True)


def report_problem(folder: str, sentence: str) -> None:
    """Warns that a process could not be recorded, and leaves the reason in the run for later reports."""
    warn(sentence)
    with contextlib.suppress(OSError):
        Path(folder, f"problem-{os.urandom(8).hex()}.txt").write_text(sentence, "utf-8", "backslashreplace")
