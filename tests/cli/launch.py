"""Running the `firstdiff` that is on PATH, as a user would."""

import os
import pty
import subprocess
import sys
from pathlib import Path

DEMO_JOB = Path(__file__).resolve().parents[2] / "python" / "firstdiff" / "demo" / "train.py"
# Only so that a hang fails, instead of stalling the whole suite.
PATIENCE_S = 300


def environment(**changes):
    """This process's environment; a change to None removes a variable."""
    return {name: str(value) for name, value in {**os.environ, **changes}.items() if value is not None}


def run(*words, env=None, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    command = ["firstdiff", *map(str, words)]
    return subprocess.run(command, env=environment(**(env or {})), timeout=PATIENCE_S, check=False, **options)


def python(source):
    return [sys.executable, "-c", source]


def record(folder, *command):
    done = run("record", "-o", folder, "--", *command)
    assert done.returncode == 0, done.stderr
    return folder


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
    env = environment(**{"TERM": "xterm", "NO_COLOR": None, **changes})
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
