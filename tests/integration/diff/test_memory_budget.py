"""A step that does not fit in the budget gives the report that it gives in memory."""

import json

import pytest
import torch

import firstdiff
from support import jobs


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Embedding(16, 8), torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 16)
    )


def update_by_hand(bad):
    network = model()
    for step in range(80):
        loss = network(torch.randint(16, (4,))).square().mean() / (0 if bad and step == 30 else 1)
        (loss * (1.5 if bad and step == 3 else 1.25)).backward()
        with torch.no_grad():
            for parameter in network.parameters():
                parameter -= 0.1 * parameter.grad
                parameter.grad = None


@torch.no_grad()
def generate(bad):
    network, tokens = model(), torch.zeros(201, dtype=torch.long)
    for place in range(200):
        chances = (network(tokens[place]) / (0.2 if bad else 0.9)).softmax(-1)
        tokens[place + 1] = torch.multinomial(chances, 1).item()


def train(bad):
    network = model()
    optimizer = torch.optim.AdamW(network.parameters(), foreach=True)
    for step in range(30):
        scale = 1.5 if bad and step == 1 else 1.25
        (network(torch.randint(16, (4,))) * scale).square().mean().backward()
        optimizer.param_groups[0]["eps"] = 1e-3 if bad and step > 8 else 1e-8
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("job", [update_by_hand, generate, train])
def test_the_budget_changes_no_report(job, tmp_path):
    runs = [tmp_path / "good", tmp_path / "bad"]
    for bad, run in enumerate(runs):
        with firstdiff.record(run):
            job(bad)
    page = tmp_path / "page.html"
    for command in (["diff", "--html", page, *runs], ["diff", "--boundaries", *runs], ["show", "--nan", runs[1]]):
        reports = []
        for megabytes in ("", "0"):
            done = jobs.run_firstdiff(*command, "--json", env={"FIRSTDIFF_MEMORY_MB": megabytes})
            reports.append((done.returncode, json.loads(done.stdout), page.read_text()))
        assert reports[0] == reports[1]
        assert reports[0][1]["findings"] or "--html" not in command


@pytest.mark.parametrize("kind, scale", [("fault", 2.0), ("rounding", 1.0)])
def test_a_difference_after_many_equal_steps_gets_its_kind(kind, scale, tmp_path):
    """Most of those steps are not loaded."""
    for bad in (False, True):
        with firstdiff.record(tmp_path / str(bad)):
            network = model()
            optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
            for step in range(50):
                output = network(torch.randint(16, (64,)))
                (output / 7 * (3 * scale) if bad and step == 47 else output * (3 / 7)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    report = jobs.report("diff", tmp_path / "False", tmp_path / "True")
    assert (report["difference"], report["findings"][0]["step"], report["compared"]["steps"]) == (kind, 47, 50)
