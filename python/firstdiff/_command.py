"""The console script: it replaces itself with the binary that the package holds."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _undo_locale_coercion() -> None:
    """In the C locale Python sets LC_CTYPE as it starts, and the recorded job would inherit that."""
    try:
        variables = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return
    original = [variable.partition(b"=")[2] for variable in variables if variable.startswith(b"LC_CTYPE=")]
    if original:
        os.environb[b"LC_CTYPE"] = original[0]
    else:
        os.environb.pop(b"LC_CTYPE", None)


def main() -> NoReturn:
    binary = Path(__file__).parent / "bin" / "firstdiff"
    _undo_locale_coercion()
    # Python ignores these two, and what is ignored stays ignored in the job.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execve(binary, ["firstdiff", *sys.argv[1:]], {**os.environ, "FIRSTDIFF_PYTHON": sys.executable})
    except OSError as error:
        print(
            f"firstdiff: error: cannot run {binary}: {error.strerror}; reinstall with `pip install .` in a clone",
            file=sys.stderr,
        )
        sys.exit(2)
