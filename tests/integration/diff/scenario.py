"""A scenario is a job that takes `bad`. Its comments say what the report must find:

x = x * (0.5 if bad else 0.25)  # finds: argument at step 2
"""

import re

import torch
from torch import nn
from torch.nn import functional as F

import firstdiff
from support.findings import check_findings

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
