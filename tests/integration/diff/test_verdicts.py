"""Verdicts, and the options that bear on them."""

import importlib.util
import shutil

import pytest
import torch
from scenario import STEPS, adam, batches, learn, mlp
from torch import nn

import firstdiff


def train(steps=STEPS, scale=1.0, fail_at=None, norm=None, **options):
    model, (inputs, labels) = mlp(*([norm] if norm else [])), batches(steps)
    optimizer = adam(model, **options)
    for step in range(steps):
        if step == fail_at:
            raise RuntimeError("the job fails")
        learn(optimizer, model(inputs[step] * (scale if step >= 3 else 1.0)), labels[step])


def test_the_loss_shows_a_difference_later_than_it_is_born(recorded):
    report = firstdiff.diff(recorded(train), recorded(train, lr=0.5))
    assert (report.findings[0].step, report.raw["loss"]["step"]) == (0, 1)
    assert (report.compared.ranks, report.compared.steps) == (1, STEPS)


def test_the_error_is_estimated_and_the_chain_ends_at_the_loss(recorded):
    (finding,) = firstdiff.diff(recorded(train), recorded(train, scale=1.1)).findings
    assert 0.05 < finding.relative_error < 0.2
    assert finding.raw["size"] == "beyond_rounding"
    assert [finding.raw["chain"][end]["name"] for end in (0, -1)] == ["aten::mul", "loss"]


def test_a_tolerance_passes_rounding_and_not_a_fault(recorded):
    plain, fused = recorded(train), recorded(train, fused=True)
    assert firstdiff.diff(plain, fused).findings[0].raw["size"] == "rounding"
    report = firstdiff.diff(plain, fused, tolerance=1e-4)
    assert (report.verdict, report.findings) == ("identical", [])
    assert "_fused_adamw_" in report.warnings[0]
    report = firstdiff.diff(plain, recorded(train, fused=True, scale=1.1), tolerance=1e-4)
    assert [(finding.cause, finding.step) for finding in report.findings] == [("argument", 3)]


@pytest.mark.parametrize("tolerance", [-1, 1e-9, 1, float("nan")])
def test_a_tolerance_that_cannot_be_measured_is_refused(recorded, tolerance):
    run = recorded(train)
    with pytest.raises(firstdiff.Error, match="from 1e-6"):
        firstdiff.diff(run, run, tolerance=tolerance)


def test_ignored_state_does_not_count(recorded):
    runs = [recorded(train, norm=nn.BatchNorm1d(24, momentum=momentum)) for momentum in (0.1, 0.2)]
    assert "momentum" in firstdiff.diff(*runs).findings[0].summary
    assert firstdiff.diff(*runs, ignore=["*.running_*"]).verdict == "identical"


def test_an_ignored_origin_never_makes_runs_identical(recorded):
    report = firstdiff.diff(recorded(train), recorded(train, scale=1.1), ignore=["aten::mul"])
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "--ignore" in report.warnings[0]


@pytest.fixture
def failed_run(tmp_path):
    def record(**options):
        with pytest.raises(RuntimeError, match="the job fails"), firstdiff.record(tmp_path / "failed"):
            train(**options)
        return tmp_path / "failed"

    return record


def test_a_run_that_failed_is_not_identical(recorded, failed_run):
    report = firstdiff.diff(recorded(train), failed_run(fail_at=3))
    assert (report.verdict, report.compared.steps) == ("inconclusive", 3)
    assert "cut short in step 3" in report.warnings[0]


def test_a_run_that_failed_can_still_have_diverged(recorded, failed_run):
    assert firstdiff.diff(recorded(train), failed_run(fail_at=4, scale=2.0)).verdict == "diverged"


def test_runs_with_no_training_state_are_not_identical(recorded):
    for job in (lambda: None, lambda: torch.ones(3).sum()):
        assert firstdiff.diff(recorded(job), recorded(job)).verdict == "inconclusive"


def test_with_no_backward_the_models_outputs_count(recorded):
    def generate(temperature):
        model, x = mlp(nn.Softplus(beta=temperature)), batches()[0][0]
        with torch.no_grad():
            for _ in range(3):
                x = model(x).repeat(1, 2)

    same = [recorded(generate, 1.0) for _ in range(2)]
    assert firstdiff.diff(*same).verdict == "identical"
    (finding,) = firstdiff.diff(same[0], recorded(generate, 2.0)).findings
    assert (finding.cause, finding.module) == ("argument", "2")


@pytest.mark.parametrize("marks_steps", [False, True])
def test_training_with_no_optimizer(recorded, marks_steps):
    def descend(last_rate):
        weight = torch.ones(8, requires_grad=True)
        for step, x in enumerate(batches()[0]):
            (x @ weight).square().mean().backward()
            with torch.no_grad():
                weight -= weight.grad * (last_rate if step >= 2 else 0.1)
            weight.grad = None
            if marks_steps:
                firstdiff.step()

    same = [recorded(descend, 0.1) for _ in range(2)]
    assert firstdiff.diff(*same).verdict == "identical"
    (finding,) = firstdiff.diff(same[0], recorded(descend, 0.2)).findings
    assert (finding.cause, finding.step) == ("argument", 2 if marks_steps else 0)


def test_a_difference_from_before_the_recorded_steps_is_upstream(tmp_path):
    for name, rate in (("a", 0.01), ("b", 0.02)):
        with firstdiff.record(tmp_path / name, steps="2:4"):
            model, (inputs, labels) = mlp(), batches()
            optimizer = adam(model, lr=rate)
            for step in range(STEPS):
                learn(optimizer, model(inputs[step]), labels[step])
                optimizer.param_groups[0]["lr"] = 0.01
    report = firstdiff.diff(tmp_path / "a", tmp_path / "b")
    assert [(finding.cause, finding.step) for finding in report.findings] == [("upstream", 2)]


SCRIPT = """
from scenario import adam, batches, learn, mlp
{header}
def train():
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for x, y in zip(inputs, labels):
        hidden = model[0](x) * 0.5
        hidden = hidden.tanh() * {gain}
        learn(optimizer, model[2](hidden * 0.5), y)
"""


def test_two_commits_with_shifted_and_edited_lines(recorded, tmp_path):
    def commit(name, header, gain):
        (tmp_path / name).mkdir()
        path = tmp_path / name / "train.py"
        path.write_text(SCRIPT.format(header=header, gain=gain))
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        run = recorded(module.train)
        shutil.rmtree(tmp_path / name)
        return run

    old = commit("old", "", "2.0")
    assert firstdiff.diff(old, commit("moved", "\n", "2.0")).verdict == "identical"
    torch.set_num_threads(2)
    report = firstdiff.diff(old, commit("new", "\n", "3.0"))
    (finding,) = report.findings
    assert (finding.cause, finding.a.user_line.line, finding.b.user_line.line) == ("argument", 9, 10)
    assert finding.b.user_line.source == "hidden = hidden.tanh() * 3.0"
    keys = [other["key"] for other in report.raw["other_differences"]]
    assert keys.index("setting.threads") < keys.index("source.train.py")


def test_an_operator_finding_shows_the_settings_that_differ(recorded):
    def job(threads):
        torch.set_num_threads(threads)
        model, (inputs, labels) = mlp(), batches()
        optimizer = adam(model)
        for step in range(STEPS):
            learn(optimizer, model(inputs[step] * torch.randn(200_003).sum() / 400), labels[step])

    report = firstdiff.diff(recorded(job, 1), recorded(job, 2))
    (finding,) = report.findings
    assert (finding.cause, finding.a.op) == ("operator", "aten::sum")
    assert "threads 1 against 2" in " ".join(finding.notes)
    assert {"key": "setting.threads", "a": "1", "b": "2"} in report.raw["other_differences"]


@pytest.mark.stacks
def test_what_is_born_in_a_fused_kernel_is_placed_there(recorded):
    def job(gain):
        torch.compiler.reset()
        model, (inputs, labels) = mlp(), batches()
        optimizer, squash = adam(model), torch.compile(lambda x: (x * gain).tanh())
        for step in range(STEPS):
            learn(optimizer, model(squash(inputs[step])), labels[step])

    report = firstdiff.diff(recorded(job, 1.5), recorded(job, 2.5))
    (finding,) = report.findings
    assert finding.summary == "inductor::cpp_fused_mul_tanh was compiled with the constant 1.5 against 2.5."
    assert "(x * gain).tanh()" in finding.a.user_line.source


def test_a_secret_on_the_line_of_an_origin_is_masked(recorded):
    def job(factor):
        (torch.ones(4, requires_grad=True) * factor).sum().backward(), {"api_key": "swordfish"}

    report = firstdiff.diff(recorded(job, 1), recorded(job, 2))
    assert '{"api_key": "***"}' in str(report)
    assert "swordfish" not in str(report) + str(report.raw)
