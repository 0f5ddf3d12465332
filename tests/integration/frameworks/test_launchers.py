"""`firstdiff record` around each stack's own launcher, with the example unedited."""

import re

import launches
import pytest
from run_variants import EXAMPLES

import firstdiff
from support import jobs

pytestmark = pytest.mark.stacks


def record(folder, launcher, job, *options, fault=""):
    """Returns the run, and the checksum of each rank's final weights."""
    command = [*launcher(EXAMPLES / f"{launches.LAUNCH_OF[job].example}.py"), job]
    words = "firstdiff", "record", "-o", folder / "run", *options, "--", *command
    done = jobs.run(*words, env={**launches.ENVIRONMENT, "FAULT": fault}, cwd=folder)
    assert done.returncode == 0 and "firstdiff: warning" not in done.stderr, done.stdout + done.stderr
    return folder / "run", [
        weights for _, weights in sorted(re.findall(r"rank (\d) ends with weights (\w+)", done.stdout))
    ]


def restarting(script):
    return launches.torchrun(script, "--max-restarts", "1")


@pytest.mark.parametrize(
    ("job", "launcher"),
    [
        ("stage3", launches.deepspeed),
        ("trainer", launches.accelerate),
        ("fit", launches.python),
        ("spawned_workers", launches.python),
        ("restart", restarting),
    ],
)
def test_a_job_is_recorded_through_its_launcher(runs_of, tmp_path, job, launcher):
    runs = runs_of(job)
    run, weights = record(tmp_path, launcher, job)
    assert weights == [rank["unrecorded"] for rank in launches.weights_of(runs)]
    report = firstdiff.diff(runs / "clean", run)
    assert (report.verdict, report.compared.ranks, report.compared.steps) == ("identical", len(weights), 4), str(report)
    launches.check_healthy(run, job)
    launches.check_fault(run if job != "restart" else runs / "clean", runs / "backward", job, "backward")


def test_a_fault_after_a_restart_is_placed(runs_of, tmp_path):
    run, _ = record(tmp_path, restarting, "restart", fault="forward")
    launches.check_fault(runs_of("restart") / "clean", run, "restart", "forward")


def test_a_range_of_steps_counts_the_engines_steps(runs_of, tmp_path):
    run, _ = record(tmp_path, launches.deepspeed, "stage2", "--steps", "2:3", fault="forward")
    launches.check_fault(runs_of("stage2") / "clean", run, "stage2", "forward")
