"""A scenario is a job that takes `bad`. Its comments say what the report must find:

x = x * (0.5 if bad else 0.25)  # finds: argument at step 2
"""

import inspect
import re

import torch
from torch import nn
from torch.nn import functional as F

import firstdiff

STEPS = 5


def mlp(*middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), *middle, nn.Linear(24, 4))


def batches(steps=STEPS, rows=12):
    data = torch.Generator().manual_seed(1)
    return torch.randn(steps, rows, 8, generator=data), torch.randint(4, (steps, rows), generator=data)


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), **{"lr": 1e-2, **options})


def learn(optimizer, logits, labels):
    optimizer.zero_grad()
    F.cross_entropy(logits, labels).backward()
    optimizer.step()


def expected_findings(code):
    lines, first = inspect.getsourcelines(code)
    marks = [(first + i, found) for i, line in enumerate(lines) for found in re.findall(r"(\w+) at step (\d+)", line)]
    return sorted((int(step), cause, line) for line, (cause, step) in marks)


def check_findings(report, code):
    """`report` is the JSON report. A finding is at a line if either run's stack passes through it."""
    expected, file = expected_findings(code), inspect.getsourcefile(code)
    found = sorted(report["findings"], key=lambda finding: (finding["step"], finding["cause"]))
    summaries = [finding["summary"] for finding in found] + report["warnings"]
    assert [(f["step"], f["cause"]) for f in found] == [(step, cause) for step, cause, _ in expected], summaries
    assert report["verdict"] == ("diverged" if expected else "identical"), summaries
    for finding, (_, _, line) in zip(found, expected, strict=True):
        frames = [f for side in "ab" if finding[side] for f in finding[side]["stack"] + finding[side]["forward_stack"]]
        assert line in {frame["line"] for frame in frames if frame["file"] == file}, summaries


def _seeded(job, is_bad):
    torch.manual_seed(0)
    job(is_bad)


def diagnose(recorded, job):
    """Checks the job in both directions, and returns the report of good against bad."""
    good, bad = (recorded(_seeded, job, is_bad) for is_bad in (False, True))
    report = firstdiff.diff(good, bad)
    check_findings(report.raw, job)
    check_findings(firstdiff.diff(bad, good).raw, job)
    return report


def scenario(says=""):
    """Makes a test of a job. `says` is a pattern that the text report must hold."""

    def make_test(job):
        def test(recorded):
            report = diagnose(recorded, job)
            assert re.search(says, " ".join(str(report).split())), str(report)

        return test

    return make_test
