"""`firstdiff show --nan`."""

import pytest
import torch
from scenario import STEPS, adam, batches, learn, mlp

from support import jobs
from support.findings import check_findings


def train(spoil):
    model, (inputs, labels) = mlp(), batches()
    model.register_buffer("mask", torch.full((4,), -torch.inf))
    optimizer = adam(model)
    for step in range(STEPS):
        logits = model(inputs[step])
        # Neither of these reaches training state as a NaN.
        logits.detach().log().sum().item()
        logits = logits + logits.detach().log().nan_to_num(0.0) * 0
        learn(optimizer, spoil(logits) if step >= 2 else logits, labels[step])


def harmless(logits):
    return logits


def in_forward(logits):
    return logits.sqrt()  # finds: not_finite at step 2


def in_backward(logits):
    return logits + (logits * 0).sqrt()  # finds: not_finite at step 2


def by_overflow(logits):
    large = (logits.abs() + 100).exp()  # finds: not_finite at step 2
    return large - large


def by_a_mask_that_covers_a_row(logits):
    masked = logits.masked_fill(torch.tensor(True), -torch.inf)
    return masked.softmax(-1)  # finds: not_finite at step 2


@pytest.mark.parametrize("spoil", [harmless, in_forward, in_backward, by_overflow, by_a_mask_that_covers_a_row])
def test_the_op_that_makes_it_is_named(recorded, spoil):
    check_findings(jobs.report("show", recorded(train, spoil), "--nan"), spoil)


def test_an_overflow_that_a_scaler_skips_reaches_no_state(recorded):
    def job():
        weight, scaler = torch.ones(4, requires_grad=True), torch.amp.GradScaler("cpu")
        scaler.scale(weight.half().float().sum()).backward()
        scaler.step(torch.optim.SGD([weight]))
        assert weight.grad.isinf().all()

    report = jobs.report("show", recorded(job), "--nan")
    assert (report["verdict"], report["compared"]["steps"]) == ("identical", 1)
