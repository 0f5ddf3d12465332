"""Tells the user, now and in the run, that a process could not be recorded."""

import contextlib
import os
import sys
from pathlib import Path


def warn(sentence: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"firstdiff: warning: {sentence}", file=sys.stderr, flush=True)


def report_problem(folder: str, sentence: str) -> None:
    warn(sentence)
    with contextlib.suppress(OSError):
        Path(folder, f"problem-{os.urandom(8).hex()}.txt").write_text(sentence, "utf-8", "backslashreplace")
