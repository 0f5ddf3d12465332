"""Differences that cross ranks, and races, under real torchrun."""

import shutil

import distributed_jobs
import pytest

import firstdiff
from support import jobs
from support.findings import check_findings

each_job = pytest.mark.parametrize("job", distributed_jobs.JOBS, ids=lambda job: job.__name__)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = jobs.run(*jobs.python(distributed_jobs.__file__, folder, ranks=2))
    assert done.returncode == 0, done.stderr
    return folder


@each_job
@pytest.mark.parametrize("memory", ["", "0"], ids=["at once", "by turns"])
def test_the_origin_is_found_on_its_own_rank(runs, job, memory, monkeypatch):
    monkeypatch.setenv("FIRSTDIFF_MEMORY_MB", memory)
    good, bad = runs / job.__name__ / "good", runs / job.__name__ / "bad"
    for report in (firstdiff.diff(good, bad), firstdiff.diff(bad, good)):
        check_findings(report.raw, job)
        for finding in report.findings:
            assert finding.rank == (1 if finding.step == 2 else 0)
            assert any("rank 1 alone, on host" in note for note in finding.notes) == (finding.rank == 1)


@each_job
def test_healthy_runs_have_no_race(runs, job):
    report = jobs.report("races", runs / job.__name__ / "good")
    assert (report["verdict"], report["findings"]) == ("identical", [])


def test_a_race_that_changed_nothing_is_found_in_one_run(runs):
    (finding,) = jobs.report("races", runs / "harmless_race" / "bad")["findings"]
    assert [(place["label"], place["place"]["user_line"]["source"]) for place in finding["related"]] == [
        ("launch", "work = dist.all_reduce(gradient, async_op=True)"),
        ("access", "gradient.norm()"),
        ("wait", "work.wait()"),
    ]
    (warning,) = firstdiff.diff(runs / "harmless_race" / "good", runs / "harmless_race" / "bad").warnings
    assert "Run B has a race" in warning


def test_a_missing_rank_is_never_identical(runs, tmp_path):
    whole = runs / "ddp" / "good"
    shutil.copytree(whole, tmp_path / "part")
    next((tmp_path / "part").glob("process-*")).unlink()
    for other in (whole, tmp_path / "part"):
        report = firstdiff.diff(other, tmp_path / "part")
        assert report.verdict == "inconclusive"
        assert any("no trace of rank" in warning for warning in report.warnings)
