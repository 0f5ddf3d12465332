"""Real code that computes one model in two ways: two versions of a library, and a port with pretrained weights."""

import os
from pathlib import Path

import gpt2_port
import pytest

import firstdiff
from support import jobs

pytestmark = pytest.mark.stacks


def faults_of(report):
    return [finding for finding in report.findings if finding.kind != "rounding"]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """Compares the original with the port."""
    folder = tmp_path_factory.mktemp("gpt2")

    def run_of(which, bug, steps):
        run = folder / f"{which}-{bug}-{steps}"
        if not run.exists():
            with firstdiff.record(run):
                gpt2_port.run(which, bug, steps)
        return run

    return lambda bug, steps: firstdiff.diff(
        run_of("original", None, steps), run_of("port", bug, steps), tolerance="auto"
    )


@pytest.mark.parametrize("steps", [0, 2])
def test_a_right_port_of_gpt2_passes(gpt2, steps):
    report = gpt2(None, steps)
    assert (report.verdict, report.difference) == ("identical", "rounding"), str(report)
    assert {match["how"] for match in report.raw["boundaries"]["map"]} == {"renamed", "transposed"}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(("bug", "module"), [("gelu", "act"), ("epsilon", "feed_norm"), ("transpose", "mix")])
def test_a_wrong_port_of_gpt2_is_named(gpt2, bug, module, steps):
    report = gpt2(bug, steps)
    (fault,) = faults_of(report)
    assert (fault.kind, fault.step, fault.b.module) == ("fault", 0, f"layers.3.{module}"), str(report)
    assert {"gelu": "aten::gelu", "epsilon": "eps", "transpose": "transposes"}[bug] in fault.summary


@pytest.mark.parametrize("tokens", ["uneven", "even"])
def test_transformers_changed_the_divisor_of_the_loss_and_its_masks_do_not_matter(tmp_path, tokens):
    """With equally many tokens in each microbatch, the mean of their means is the right loss."""
    job = jobs.python(Path(__file__).with_name("accumulating_trainer.py"), tmp_path / "output", tokens)
    old = os.pathsep.join([os.environ["OLD_TRANSFORMERS"], os.environ["PYTHONPATH"]])
    jobs.record(tmp_path / "old", job, env={"PYTHONPATH": old})
    jobs.record(tmp_path / "new", job)
    report = firstdiff.diff(tmp_path / "old", tmp_path / "new", tolerance="auto")
    assert report.verdict == ("diverged" if tokens == "uneven" else "identical"), str(report)
    assert [(fault.cause, fault.step, fault.b.op) for fault in faults_of(report)] == (
        [("argument", 0, "aten::div")] if tokens == "uneven" else []
    )
    assert "mask" not in str(report.raw["findings"])
