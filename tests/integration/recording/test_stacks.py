"""The direct reader of CPython's frames, against each interpreter's own account. It needs no torch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import firstdiff
from support import jobs

SOURCE = Path(firstdiff.__file__).with_name("hook") / "python_stack_direct.c"


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    candidates = [sys.executable, shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
    for python in filter(None, candidates):
        done = jobs.run(python, "-c", "import sysconfig as s; print(s.get_python_version(), s.get_path('include'))")
        found, _, headers = done.stdout.strip().partition(" ")
        if found == version and Path(headers, "Python.h").exists():
            return python, headers
    pytest.skip(f"no Python {version} with headers is installed")


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13"])
def test_frames(tmp_path, version):
    python, headers = find_python(version)
    library = tmp_path / "stack.so"
    flags = ["-O2", "-DNDEBUG", "-Wall", "-Werror", "-shared", "-fPIC", "-isystem", headers]
    subprocess.run(["cc", *flags, SOURCE, "-o", library], check=True)
    done = jobs.run(python, Path(__file__).with_name("scripts") / "frames.py", library)
    assert (done.stdout, done.stderr) == ("200 stacks agree\n", "")
