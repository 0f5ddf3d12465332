"""`check` records twice, keeps the job's output apart, and leaves nothing behind."""

import json
import re

import pytest
from console import assert_trouble, run_on_terminal

from support import jobs
from support.jobs import run_firstdiff

JOB = """
import os, sys, torch
weight = torch.full([8], {start}, requires_grad=True)
weight.square().sum().backward()
print("job says", sys.stdin.read())
os.symlink(os.environ["PRECIOUS"], os.environ["FIRSTDIFF_RUN"] + "/../link" + str(os.getpid()))
"""


@pytest.fixture
def check(tmp_path):
    scratch, precious = tmp_path / "scratch", tmp_path / "precious"
    scratch.mkdir()
    precious.mkdir()
    (precious / "input").write_text("hello")

    def run_check(*words):
        with (precious / "input").open() as stdin:
            return run_firstdiff("check", *words, stdin=stdin, env={"TMPDIR": scratch, "PRECIOUS": precious})

    yield run_check
    assert not list(scratch.glob("firstdiff-*"))
    assert (precious / "input").exists()


def test_a_job_that_repeats_itself(check):
    done = check("--json", "--", *jobs.python("-c", JOB.format(start=1.5)))
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (0, "identical")
    assert done.stderr.count("job says hello") == 2


def test_a_job_that_does_not_and_its_kept_runs(check, tmp_path):
    kept = tmp_path / "kept"
    done = check("--keep", kept, "--", *jobs.python("-c", JOB.format(start="float(os.getpid())")))
    assert done.returncode == 1
    assert done.stdout == run_firstdiff("diff", kept / "a", kept / "b").stdout


def test_a_used_folder_is_refused_before_the_job_runs(check, tmp_path):
    done = check("--keep", tmp_path / "precious", "--", "echo", "job ran")
    assert_trouble(done, "not empty")
    assert "job ran" not in done.stderr


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        (["sh", "-c", "exit 1"], "exited with status 1"),
        (["sh", "-c", "kill -9 $$"], "killed by signal 9"),
        (["no-such-command"], "command not found"),
        (["true"], "never imported torch"),
    ],
)
def test_a_job_that_gives_no_run_is_trouble(check, command, phrase):
    done = check("--json", "--", *command)
    assert_trouble(done, phrase)
    assert "second run" not in done.stderr


def test_no_room_for_temporary_runs(tmp_path):
    assert_trouble(run_firstdiff("check", "true", env={"TMPDIR": tmp_path / "absent"}), "TMPDIR")


def test_progress_shows_on_a_terminal_and_is_wiped_before_the_report():
    slow_job = jobs.python(
        "-c", "import time, torch; time.sleep(0.3); torch.ones(8, requires_grad=True).sum().backward()"
    )
    assert re.search(
        rb"\rfirstdiff: comparing: +\d+%\r\x1b\[Kidentical", run_on_terminal("check", *slow_job, NO_COLOR=1)
    )
