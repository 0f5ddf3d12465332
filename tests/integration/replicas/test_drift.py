"""Each job is healthy in its good run, and has the origin and the drift that it states in its bad one."""

import json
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


@pytest.mark.parametrize("variant", ["good", "bad"])
@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if job.is_guarded])
def test_the_guard_finds_the_same_replicas_and_drift(runs, name, variant):
    report, guard = jobs.report("replicas", runs / variant), json.loads((runs / f"{variant}.json").read_text())
    groups = {(row["name"], *ranks) for row in report["replicated"] for ranks in row["groups"]}
    drifted = set(report["drifted"])
    if (name, variant) == ("experts_start_equal", "bad"):
        # Only the ops show which of these unnamed layers are the experts, so the guard doubts them all.
        groups, drifted = {group for group in groups if group[0] not in drifted}, set()
    assert set(map(tuple, guard["groups"])) == groups
    # Of a tied weight's names, the guard gives the odd rank's.
    assert set(guard["drifted"]) == drifted - {"embed.weight"}
