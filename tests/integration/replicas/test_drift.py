"""Each job is healthy in its good run, and has the origin and the drift that it states in its bad one."""

import re

import four_ranks
import pytest
import two_ranks

from support import jobs
from support.findings import check_findings

JOBS = {**two_ranks.JOBS, **four_ranks.JOBS}
each_job = pytest.mark.parametrize("name", JOBS)


@pytest.fixture
def runs(request, name):
    return request.getfixturevalue("two" if name in two_ranks.JOBS else "four") / name


@each_job
def test_a_healthy_run_has_no_drift(runs, name):
    report = jobs.report("replicas", runs / "good")
    assert (report["verdict"], report["findings"], report["drifted"]) == ("identical", [], []), report["warnings"]


@each_job
def test_the_origin_and_what_drifts(runs, name):
    job, report = JOBS[name], jobs.report("replicas", runs / "bad")
    check_findings(report, job.train)
    assert sorted(report["drifted"]) == sorted(job.drifted)
    assert all((finding["rank"], finding["confidence"] != "low") == (job.rank, True) for finding in report["findings"])
    text = " ".join(jobs.run("firstdiff", "replicas", runs / "bad").stdout.split())
    assert re.search(job.says, text), text
    assert not re.search(r"\b[Rr]un [AB]\b|\b(both|[Tt]he) runs\b|each run", text)
