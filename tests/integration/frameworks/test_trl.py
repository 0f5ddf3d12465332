"""TRL's GRPOTrainer on a small pretrained model, which the first test downloads."""

import re

import pytest

import firstdiff

pytestmark = pytest.mark.stacks


def rollouts_of(recorded, *settings):
    import grpo

    return firstdiff.rollouts(recorded(grpo.train, *settings))


@pytest.mark.parametrize("uses_lora", [False, True])
def test_a_healthy_job_differs_by_rounding(recorded, uses_lora):
    report = rollouts_of(recorded, uses_lora)
    assert (report.verdict, report.raw["difference"]) == ("identical", "rounding"), str(report)
    assert (report.raw["tokens"]["sequences"], report.raw["tokens"]["unjudged"]) == (8, 0)


@pytest.mark.parametrize("uses_lora", [False, True])
@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("temperature", "at a temperature of 1, and the trainer computes its own at 0.7"),
        ("positions", "The sampler gives token .* the position"),
        ("mask", "The trainer attends to .* a mask is missing"),
    ],
)
def test_a_fault_is_named(recorded, uses_lora, fault, says):
    report = rollouts_of(recorded, uses_lora, fault, 1)
    (finding,) = (each for each in report.raw["findings"] if each["kind"] != "rounding")
    assert (finding["kind"], finding["step"]) == ("fault", 0)
    assert re.search(says, finding["summary"]), str(report)
