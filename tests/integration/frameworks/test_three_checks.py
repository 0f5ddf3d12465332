"""What must hold on every stack: recording is harmless, healthy runs raise no alarm, and a fault is placed."""

from launches import LAUNCH_OF, alarms, check_fault, check_healthy, each, weights_of

import firstdiff

TRAINING = [job for job, launch in LAUNCH_OF.items() if launch.example != "generation"]


@each()
def test_recording_leaves_the_weights_unchanged(runs_of, job):
    ranks = weights_of(runs_of(job))
    assert len(ranks) == LAUNCH_OF[job].ranks
    for weights in ranks:
        assert weights["unrecorded"] == weights["clean"] == weights["again"] != weights["forward"]


@each()
def test_clean_runs_raise_no_alarm(runs_of, job):
    runs = runs_of(job)
    report = firstdiff.diff(runs / "clean", runs / "again")
    assert (report.verdict, alarms(report.warnings)) == ("identical", []), str(report)
    assert (report.compared.ranks, report.compared.steps) == (LAUNCH_OF[job].ranks, 4 if job in TRAINING else 0)
    check_healthy(runs / "clean", job)


@each()
def test_a_fault_in_the_forward_pass_is_placed(runs_of, job):
    check_fault(runs_of(job) / "clean", runs_of(job) / "forward", job, "forward")


@each(TRAINING)
def test_a_fault_in_the_backward_pass_is_placed(runs_of, job):
    """It reaches no loss in its own step, so the search has to pass through the stack's reductions."""
    check_fault(runs_of(job) / "clean", runs_of(job) / "backward", job, "backward")
