"""`firstdiff show --spikes`, and the flags in the overview."""

import json
import re
from pathlib import Path

import pytest
import torch
from scenario import adam, mlp
from torch.nn import functional as F

import firstdiff
from support import jobs
from support.findings import check_findings


class Fault:
    """Each method is a place where a subclass may go wrong. They are told the step."""

    def batch(self, step, x, y):
        return x, y

    def output(self, step, logits):
        return logits

    def prepare(self, step, model, optimizer):
        pass

    def update(self, optimizer):
        optimizer.step()


def train(fault, steps=75, rows=64):
    model = mlp()
    model[-1].register_forward_hook(lambda _module, _inputs, logits: fault.output(step, logits))
    optimizer = adam(model)
    for step in range(steps):
        fault.prepare(step, model, optimizer)
        x = torch.randn(rows, 8)
        # It jumps too, and leads to nothing.
        (x * (1000 if step % 70 == 69 else 1)).sum().item()
        x, y = fault.batch(step, x, x[:, :4].argmax(1))
        F.cross_entropy(model(x), y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        fault.update(optimizer)
        optimizer.zero_grad()


class ScaledBatch(Fault):
    source = "batch"

    def batch(self, step, x, y):
        if step == 69:
            x = x * -60  # finds: spike at step 69
            x = x.clone()
        return x, y


class EmptyBatch(Fault):
    source = "batch"

    def batch(self, step, x, y):
        return x * (step != 69), y  # finds: spike at step 69


class LargeActivation(Fault):
    source = "activation"

    def output(self, step, logits):
        return logits / (-0.02 if step == 69 else 1)  # finds: spike at step 69


class SingularDerivative(Fault):
    """The loss stays as it is, and clipping hides the gradients."""

    source = "gradient"

    def output(self, step, logits):
        zero = logits - logits.detach()
        return logits + (zero + (1e-12 if step == 69 else 1)).sqrt()  # finds: spike at step 69


class HighRate(Fault):
    source = "update"

    def prepare(self, step, model, optimizer):
        optimizer.param_groups[0]["lr"] = 2 if step == 69 else 0.01

    def update(self, optimizer):
        optimizer.step()  # finds: spike at step 69


class NegatedWeight(Fault):
    source = "update"

    def prepare(self, step, model, optimizer):
        if step == 69:
            model[0].weight.data.neg_()  # finds: spike at step 69


@pytest.mark.parametrize(
    "fault", [ScaledBatch, EmptyBatch, LargeActivation, SingularDerivative, HighRate, NegatedWeight]
)
def test_a_spike_is_followed_to_its_line(recorded, fault):
    report = firstdiff.spikes(recorded(train, fault()))
    check_findings(report.raw, fault)
    spike = report.findings[0].raw["spike"]
    assert (spike["source"], spike["step"]) == (fault.source, 70 if fault is HighRate else 69)
    assert spike["in"] == ("gradients" if fault is SingularDerivative else "loss")
    assert (fault is HighRate) == ("lr of param_groups[0] goes from 0.01 to 2" in " ".join(report.findings[0].notes))


def test_wrong_labels_are_not_blamed_on_the_model(recorded):
    class WrongLabels(Fault):
        def batch(self, step, x, y):
            return x, (y + (step == 69)) % 4

    (finding,) = firstdiff.spikes(recorded(train, WrongLabels())).findings
    assert (finding.step, finding.raw["spike"]["source"]) in [(69, "loss"), (69, None)]
    assert "labels" in finding.next


def test_a_thousand_healthy_steps_have_none(recorded):
    report = firstdiff.spikes(recorded(train, Fault(), steps=1000, rows=8))
    assert (report.verdict, report.compared.steps) == ("identical", 1000), str(report)


def test_a_loss_scale_that_grows_is_none(recorded):
    def job():
        weight, scaler = torch.ones(8, requires_grad=True), torch.amp.GradScaler("cpu", growth_interval=40)
        optimizer = torch.optim.SGD([weight], lr=1e-4)
        for _ in range(50):
            scaler.scale(weight.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 2**17

    assert firstdiff.spikes(recorded(job)).verdict == "identical"


def test_a_short_run_cannot_be_called_clean(recorded):
    done = jobs.run_firstdiff("show", recorded(train, Fault(), steps=10), "--spikes")
    assert done.returncode == 2
    assert "at least 24 steps" in done.stdout


class TwoSpikesAndANan(Fault):
    def batch(self, step, x, y):
        return x * (-60 if step in (50, 52, 90) else 1), y if step != 70 else torch.full_like(y, -100)


@pytest.mark.parametrize("level", ["full", "light"])
def test_the_overview_flags_what_its_middle_would_hide(tmp_path, level):
    with firstdiff.record(run := tmp_path / "run", level=level):
        train(TwoSpikesAndANan(), steps=110)
    done = jobs.run_firstdiff("show", run)
    assert done.returncode == 0
    flags = re.findall(r"^ +(\d+) .*<- (.*)", done.stdout, re.MULTILINE)
    assert flags == [("50", "loss spike"), ("70", "first NaN or Inf"), ("90", "loss spike")]
    flagged = jobs.report("show", run)["flagged"]
    spikes = [entry["spike"] for entry in flagged if entry["cause"] == "spike"]
    assert [(spike["last_step"], spike["source"]) for spike in spikes] == [(52, "batch"), (90, "batch")]
    assert [spike["factor"] for spike in spikes] == pytest.approx([60, 60], rel=0.15)
    done = jobs.run_firstdiff("show", run, "--spikes", "--json")
    assert done.returncode == 1
    assert [finding["summary"] for finding in json.loads(done.stdout)["findings"]] == [f["summary"] for f in flagged]


def test_a_gradient_is_followed_to_the_rank_that_sent_it(tmp_path):
    jobs.record(tmp_path / "run", jobs.python(Path(__file__).with_name("spiking_ranks.py"), ranks=2))
    by_batch, by_gradient = firstdiff.spikes(tmp_path / "run").findings
    assert (by_batch.step, by_batch.rank, by_batch.raw["spike"]["source"]) == (45, 1, "batch")
    assert (by_gradient.step, by_gradient.rank, by_gradient.raw["spike"]["source"]) == (90, 1, "gradient")
    assert "sqrt" in by_gradient.a.user_line.source
