"""The command on a terminal, and what its errors look like."""

import os
import pty
import subprocess

from support import ROOT
from support.jobs import environment

DEMO_JOB = ROOT / "python" / "firstdiff" / "demo" / "train.py"


def read_terminal(master, until=None):
    """Everything up to `until`, or up to when the last process lets go of the terminal."""
    seen = b""
    while until is None or until not in seen:
        try:
            piece = os.read(master, 4096)
        except OSError:
            break
        if not piece:
            break
        seen += piece
    return seen


def run_on_terminal(*words, **changes):
    master, slave = pty.openpty()
    env = environment({"TERM": "xterm", "NO_COLOR": None, **changes})
    with subprocess.Popen(["firstdiff", *map(str, words)], stdout=slave, stderr=slave, env=env):
        os.close(slave)
        seen = read_terminal(master)
    os.close(master)
    return seen


def assert_trouble(done, *phrases):
    assert done.returncode == 2
    assert done.stdout == ""
    assert "firstdiff: error: " in done.stderr
    for phrase in phrases:
        assert phrase in done.stderr
