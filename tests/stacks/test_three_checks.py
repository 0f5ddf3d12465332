"""What must hold on every stack: recording is harmless, healthy runs raise no alarm, and a fault is placed."""

from stacks import LAUNCH_OF, alarms, check_fault, check_healthy, each, weights_of

import firstdiff

TRAINING = [job for job, launch in LAUNCH_OF.items() if launch.example != "generation"]


@each()
def test_recording_leaves_the_weights_unchanged(rehearsed, job):
    ranks = weights_of(rehearsed(job))
    assert len(ranks) == LAUNCH_OF[job].ranks
    for weights in ranks:
        assert weights["unrecorded"] == weights["clean"] == weights["again"] != weights["forward"]


@each()
def test_clean_runs_raise_no_alarm(rehearsed, job):
    runs = rehearsed(job)
    report = firstdiff.diff(runs / "clean", runs / "again")
    assert (report.verdict, alarms(report.warnings)) == ("identical", []), str(report)
    assert (report.compared.ranks, report.compared.steps) == (LAUNCH_OF[job].ranks, 4 if job in TRAINING else 0)
    check_healthy(runs / "clean", job)


@each()
def test_a_fault_in_the_forward_pass_is_placed(rehearsed, job):
    check_fault(rehearsed(job) / "clean", rehearsed(job) / "forward", job, "forward")


@each(TRAINING)
def test_a_fault_in_the_backward_pass_is_placed(rehearsed, job):
    """It reaches no loss in its own step, so the search has to pass through the stack's reductions."""
    check_fault(rehearsed(job) / "clean", rehearsed(job) / "backward", job, "backward")
