"""torchtitan's trainer: one rank against its layouts, and a resume from its own checkpoint."""

import pytest
from launches import each

import firstdiff
from support import jobs

pytestmark = pytest.mark.stacks

layouts = each(["titan_fsdp2", "titan_tensor_parallel", "titan_pipeline"])


@pytest.fixture
def alone(other_runs):
    return other_runs("titan_alone", ranks=1) / "alone"


@layouts
def test_a_layout_differs_from_one_rank_only_by_rounding(alone, runs_of, job):
    report = firstdiff.diff(alone, runs_of(job) / "clean")
    assert (report.verdict, report.compared.steps) == ("identical", 4), str(report)


@layouts
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_fault_in_a_layout_is_placed(alone, runs_of, job, phase):
    report = firstdiff.diff(alone, runs_of(job) / phase)
    first = report.findings[0]
    assert (report.verdict, first.step, first.phase) == ("diverged", 2, phase), str(report)
    assert first.module == "layers.1.feed_forward.w1", str(report)


@pytest.mark.parametrize("layout", ["fsdp2", "pipeline"])
def test_a_resume_is_exact_unless_it_forgets_the_optimizer(other_runs, layout):
    runs = other_runs("titan_resumes")
    report = firstdiff.diff(runs / layout, runs / f"{layout}_resumed")
    assert (report.verdict, report.compared.steps) == ("identical", 2), str(report)
    report = firstdiff.diff(runs / layout, runs / f"{layout}_without_optimizer")
    assert (report.verdict, report.findings[0].step) == ("diverged", 2), str(report)


def test_replicas_agree_with_no_warning(other_runs):
    report = jobs.report("replicas", other_runs("titan_resumes") / "replicated")
    assert (report["verdict"], report["warnings"], len(report["replicated"])) == ("identical", [], 21)
