"""Recorded runs that the command-line tests share. No test may change them."""

import shutil
import sys

import pytest
from console import DEMO_JOB

from support import jobs
from support.jobs import run_firstdiff


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder, run_firstdiff("demo", "--python", sys.executable, "--keep", folder)


@pytest.fixture
def good(demo):
    return demo[0] / "good"


@pytest.fixture
def bad(demo):
    return demo[0] / "bad"


@pytest.fixture(scope="session")
def empty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    jobs.record(folder, jobs.python("-c", "pass"))
    return folder


@pytest.fixture(scope="session")
def demo_line():
    """The number of the first line of the demo job that holds some text."""
    lines = DEMO_JOB.read_text().splitlines()
    return lambda text: next(number for number, line in enumerate(lines, 1) if text in line)


@pytest.fixture
def no_compiler(tmp_path_factory):
    """Changes to the environment that leave only firstdiff on PATH, and no hook built earlier."""
    folder = tmp_path_factory.mktemp("bare")
    (folder / "firstdiff").symlink_to(shutil.which("firstdiff"))
    return {"PATH": folder, "CXX": None, "CC": None, "XDG_CACHE_HOME": folder, "FIRSTDIFF_CACHE": folder}
