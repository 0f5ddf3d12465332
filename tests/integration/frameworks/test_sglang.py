"""SGLang as the sampler, on the CPU. `make test-stacks` installs it in the folder that SGLANG names."""

import os
import re
from pathlib import Path

import pytest

import firstdiff
from support import jobs

pytestmark = pytest.mark.stacks

EXAMPLE = Path(__file__).parents[3] / "examples" / "stacks" / "served_rollouts.py"


def rollouts_of(folder, *fault):
    path = os.pathsep.join([os.environ["SGLANG"], os.environ.get("PYTHONPATH", "")])
    jobs.record(folder / "run", jobs.python(EXAMPLE, *fault), env={"PYTHONPATH": path})
    return firstdiff.rollouts(folder / "run")


def test_a_healthy_job_differs_by_rounding(tmp_path):
    report = rollouts_of(tmp_path)
    assert (report.verdict, report.raw["difference"]) == ("identical", "rounding"), str(report)
    assert (report.raw["tokens"]["sequences"], report.raw["tokens"]["unjudged"]) == (12, 0)


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("temperature", "at a temperature of 1, and the trainer computes its own at 0.7"),
        ("mask", "The trainer attends to .* a mask is missing"),
        ("stale", r"layers\.1\.self_attn\.k_proj\.weight .* step 0"),
    ],
)
def test_a_fault_is_named(tmp_path, fault, says):
    report = rollouts_of(tmp_path, fault)
    (finding,) = (each for each in report.raw["findings"] if each["kind"] != "rounding")
    assert re.search(says, finding["summary"]), str(report)
