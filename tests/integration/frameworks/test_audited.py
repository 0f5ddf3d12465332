"""`firstdiff audit` on every stack: a healthy job has no finding, and ends with the weights of a plain run."""

import json

import launches
import pytest
import run_variants

from support import jobs

pytestmark = pytest.mark.stacks


@pytest.mark.parametrize("launch", launches.LAUNCHES, ids=lambda launch: launch.jobs.split()[0])
def test_no_finding_and_the_same_weights(runs_of, launch, tmp_path):
    names = launch.jobs.split()
    command = [*(launch.launcher or launches.python)(run_variants.__file__), launch.example, tmp_path, *names]
    env = {**launches.ENVIRONMENT, "UNRECORDED": 1}
    done = jobs.run_firstdiff("audit", "--json", "--steps", "0:", "--", *command, env=env)
    report = json.loads(done.stdout)
    assert [finding["summary"] for finding in report["findings"]] == []
    assert (report["verdict"], report["compared"]["ranks"]) == ("identical", launch.ranks), done.stderr
    if launch.example != "generation":
        assert report["compared"]["steps"] == 4 * len(names)
    assert [row["ops"] for row in report["audit"]["unchecked"] if row["reason"] == "failed"] == []
    for name in names:
        audited, plain = (launches.weights_of(runs) for runs in (tmp_path / name, runs_of(name)))
        assert [weights["unrecorded"] for weights in audited] == [weights["unrecorded"] for weights in plain]
