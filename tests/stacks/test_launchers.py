"""`firstdiff record` around each stack's own launcher, with the example unedited."""

import re

import jobs
import pytest
import stacks
from rehearse import EXAMPLES

import firstdiff

pytestmark = pytest.mark.stacks


def record(folder, launcher, job, *options, fault=""):
    """Returns the run, and the checksum of each rank's final weights."""
    command = [*launcher(EXAMPLES / f"{stacks.LAUNCH_OF[job].example}.py"), job]
    words = "firstdiff", "record", "-o", folder / "run", *options, "--", *command
    done = jobs.run(*words, env={**stacks.ENVIRONMENT, "FAULT": fault}, cwd=folder)
    assert done.returncode == 0 and "firstdiff: warning" not in done.stderr, done.stdout + done.stderr
    return folder / "run", [
        weights for _, weights in sorted(re.findall(r"rank (\d) ends with weights (\w+)", done.stdout))
    ]


def restarting(script):
    return stacks.torchrun(script, "--max-restarts", "1")


@pytest.mark.parametrize(
    ("job", "launcher"),
    [
        ("stage3", stacks.deepspeed),
        ("trainer", stacks.accelerate),
        ("fit", stacks.python),
        ("spawned_workers", stacks.python),
        ("restart", restarting),
    ],
)
def test_a_job_is_recorded_through_its_launcher(rehearsed, tmp_path, job, launcher):
    runs = rehearsed(job)
    run, weights = record(tmp_path, launcher, job)
    assert weights == [rank["unrecorded"] for rank in stacks.weights_of(runs)]
    report = firstdiff.diff(runs / "clean", run)
    assert (report.verdict, report.compared.ranks, report.compared.steps) == ("identical", len(weights), 4), str(report)
    stacks.check_healthy(run, job)
    stacks.check_fault(run if job != "restart" else runs / "clean", runs / "backward", job, "backward")


def test_a_fault_after_a_restart_is_placed(rehearsed, tmp_path):
    run, _ = record(tmp_path, restarting, "restart", fault="forward")
    stacks.check_fault(rehearsed("restart") / "clean", run, "restart", "forward")


def test_a_range_of_steps_counts_the_engines_steps(rehearsed, tmp_path):
    run, _ = record(tmp_path, stacks.deepspeed, "stage2", "--steps", "2:3", fault="forward")
    stacks.check_fault(rehearsed("stage2") / "clean", run, "stage2", "forward")
