"""`doctor`, and how it and `demo` choose a Python."""

import os
import re
import sys
import venv

import pytest
from console import assert_trouble

from support.jobs import run_firstdiff


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("no-torch")
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python3"


def states(done):
    return {subject: state for state, subject in re.findall(r"^(ok|note|FAIL) +(\S+)", done.stdout, re.MULTILINE)}


def test_it_turns_to_the_python_that_has_torch(bare_python, tmp_path):
    wrapper = tmp_path / "python3"
    wrapper.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    env = {"FIRSTDIFF_PYTHON": bare_python, "PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": None}
    done = run_firstdiff("doctor", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "python3 (the first on PATH)" in done.stdout
    checked = ["python", "torch", "C++", "hook", "recording", "fingerprint"]
    assert {"CUDA": "ok", **states(done)} == {**dict.fromkeys([*checked, "CUDA"], "ok"), "GPU": "note"}
    assert "has not yet run on a GPU" in done.stdout


def test_a_python_without_torch(bare_python):
    done = run_firstdiff("doctor", "--python", bare_python)
    assert (done.returncode, states(done)["torch"]) == (1, "FAIL")
    assert f"{bare_python} -m pip install torch" in done.stdout
    assert_trouble(run_firstdiff("demo", "--python", bare_python), "pip install torch", "--python")


def test_a_torch_that_cannot_be_imported(bare_python, tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libgomp.so.1 is missing')")
    done = run_firstdiff("doctor", "--python", bare_python, env={"PYTHONPATH": tmp_path})
    assert done.returncode == 1
    assert "libgomp.so.1 is missing" in done.stdout


def test_no_compiler(no_compiler):
    done = run_firstdiff("doctor", "--python", sys.executable, env=no_compiler)
    assert (done.returncode, states(done)["C++"]) == (1, "FAIL")
    assert "g++" in done.stdout


@pytest.mark.parametrize(("program", "phrase"), [("no-such-python", "cannot be run"), ("true", "not a working Python")])
def test_something_that_is_no_python(program, phrase):
    done = run_firstdiff("doctor", "--python", program)
    assert done.returncode == 1
    assert phrase in done.stdout
