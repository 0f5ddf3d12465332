"""`firstdiff guard` on a job with no edit."""

import re
from pathlib import Path

import pytest

from support import jobs

JOB = Path(__file__).with_name("scripts") / "unedited.py"


def guard(folder, *options, job=JOB):
    # With no compiler and an empty cache, since the guard builds no hook.
    environment = {"CXX": "/bin/false", "XDG_CACHE_HOME": str(folder / "cache"), "TMPDIR": str(folder)}
    return jobs.run("firstdiff", "guard", *options, "--", *jobs.python(job, folder), env=environment)


def test_a_drift_stops_the_job(tmp_path):
    done = guard(tmp_path)
    assert done.returncode == 1
    assert "checking 4 replicated parameters on 2 ranks, every step\n  4 because DDP" in done.stderr
    assert "ReplicaDriftError: replicas differ after step 6, in 2 parameters" in done.stderr
    assert "parameters: 1.bias, 1.weight\n" in done.stderr
    assert len(done.stdout.splitlines()) == 2
    assert not list(tmp_path.glob("firstdiff-*")) + list(tmp_path.glob("cache/firstdiff"))


def test_the_options_reach_the_job(tmp_path):
    done = guard(tmp_path, "--every", 2, "--on-drift", "repair", "--sharded", "1.*", "--replicated", "1.w*@0,1")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("warning") == 1
    assert "replicas differ after steps 6 to 7, in 1 parameter" in done.stderr
    assert "repaired from rank 0\n    parameters: 1.weight\n    why they must agree: you said so" in done.stderr
    assert len(set(done.stdout.splitlines()[2:])) == 1


def test_a_lone_probe_stalls_nothing_and_a_teacher_is_checked(tmp_path):
    done = guard(tmp_path, "--on-drift", "warn", job=JOB.with_name("side_models.py"))
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("firstdiff: warning") == 3, done.stderr
    assert re.findall(r"replicas differ after step (\d+).*?parameters: (.*?)\n", done.stderr, re.DOTALL) == [
        ("2", "weight"),
        ("6", "bias"),
        ("10", "weight of untrained Linear"),
    ]


def test_a_job_that_was_never_checked_is_not_passed_in_silence():
    done = jobs.run("firstdiff", "guard", "--", "echo", "hello")
    assert (done.returncode, done.stdout) == (0, "hello\n")
    assert "no replicas were checked" in done.stderr


@pytest.mark.parametrize(("command", "status"), [(["sh", "-c", "exit 7"], 7), (["no-such-command"], 127)])
def test_the_status_is_the_job_s(command, status):
    assert jobs.run("firstdiff", "guard", "--", *command).returncode == status


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--every", "0"], "whole number from 1"),
        (["--on-drift", "fix"], "raise, warn or repair"),
        (["--timeout", "9999999999"], "at most"),
        (["--replicated", "norm@0,0"], "name each rank once"),
        (["--sharded", "a\ntied b,c"], "one line"),
    ],
)
def test_bad_options_are_refused_before_the_job_runs(options, words):
    done = jobs.run("firstdiff", "guard", *options, "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
