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


@pytest.mark.parametrize("looks", ["step", "hook"])
def test_the_jobs_own_code_gets_the_jobs_own_closure(recorded, looks):
    seen, given = [], []

    class Looking(torch.optim.SGD):
        def step(self, closure):
            seen.append(closure)
            return super().step(closure)

    def job():
        model = Model()
        optimizer = (Looking if looks == "step" else torch.optim.SGD)(model.parameters(), lr=0.1)
        if looks == "hook":
            optimizer.register_step_post_hook(lambda _, args, __: seen.append(args[1]))
        for tokens in batches():
            given.append(
                lambda tokens=tokens: optimizer.zero_grad() or (loss_of(model(tokens), tokens) * 1.0).backward()
            )
            optimizer.step(given[-1])

    run = recorded(job)
    assert seen == given
    report = firstdiff.diff(recorded(train, "before"), run)
    assert (report.verdict, report.warnings) == ("identical", []), str(report)
    (finding,) = firstdiff.diff(run, recorded(train, "before", gain=2.0)).findings
    assert (finding.cause, finding.phase) == ("argument", "forward")


def test_the_loss_in_a_closure_is_no_part_of_the_optimizer(recorded):
    (finding,) = firstdiff.diff(recorded(train, "keyword"), recorded(train, "keyword", gain=2.0)).findings
    assert (finding.cause, finding.step, finding.phase) == ("argument", 0, "forward")
