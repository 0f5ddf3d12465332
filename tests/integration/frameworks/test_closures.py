"""Lightning and LBFGS compute the loss and its gradients in a closure, inside the optimizer's step."""

import pytest
import torch
from harness import Model, batches, loss_of

import firstdiff
from support import jobs


def train(how, gain=1.0):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for tokens in batches():

        def closure(tokens=tokens):
            optimizer.zero_grad()
            (loss_of(model(tokens), tokens) * gain).backward()

        if how == "before":
            closure()
            optimizer.step()
        elif how == "positional":
            optimizer.step(closure)
        else:
            optimizer.step(closure=closure)


@pytest.mark.parametrize("how", ["positional", "keyword"])
def test_a_closure_gives_the_gradients_of_its_own_step(recorded, how):
    report = firstdiff.diff(recorded(train, "before"), run := recorded(train, how))
    assert (report.verdict, report.warnings) == ("identical", []), str(report)
    roles = [op["role"] for op in jobs.report("show", run, "--all", "--step", 0)["ops"]]
    assert roles.count("gradient") == len(list(Model().parameters()))


def test_the_loss_in_a_closure_is_no_part_of_the_optimizer(recorded):
    (finding,) = firstdiff.diff(recorded(train, "keyword"), recorded(train, "keyword", gain=2.0)).findings
    assert (finding.cause, finding.step, finding.phase) == ("argument", 0, "forward")
