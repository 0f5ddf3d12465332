"""A run that resumes from a checkpoint, and so counts its steps from 0, against one that never stopped."""

import io
import shlex

import pytest
import torch
from scenario import adam, batches, learn, mlp
from torch import nn

import firstdiff
from support import jobs

STEPS, SAVED_AT = 7, 3


def train(checkpoint, resumes=False, forgets=None):
    model, (inputs, labels) = mlp(nn.BatchNorm1d(24), nn.Dropout(0.1)), batches(STEPS)
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 5 else 0.5)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if resumes:
        saved = torch.load(io.BytesIO(checkpoint.getvalue()))
        if forgets == "buffers":
            saved["model"].update(model.named_buffers())
        for name, part in parts.items():
            if name != forgets:
                part.load_state_dict(saved[name])
        if forgets == "to leave the weights":
            model[0].weight.data.clamp_(-0.1, 0.1)
        if forgets != "generator":
            torch.set_rng_state(saved["generator"])
    for step in range(SAVED_AT if resumes else 0, STEPS):
        if step == SAVED_AT and not resumes:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**states, "generator": torch.get_rng_state()}, checkpoint)
        index = step - SAVED_AT if resumes and forgets == "position" else step
        learn(optimizer, model(inputs[index]), labels[index])
        scheduler.step()


@pytest.fixture
def runs(recorded):
    def record(forgets=None):
        checkpoint = io.BytesIO()
        return recorded(train, checkpoint), recorded(train, checkpoint, True, forgets)

    return record


def test_a_whole_resume_is_identical_at_its_offset(runs):
    whole, resumed = runs()
    for a, b, offset in ((whole, resumed, SAVED_AT), (resumed, whole, -SAVED_AT)):
        report = firstdiff.diff(a, b)
        assert (report.verdict, report.raw["offset"], report.compared.steps) == ("identical", offset, STEPS - SAVED_AT)


def test_the_offset_can_be_given(runs):
    whole, resumed = runs()
    assert firstdiff.diff(whole, resumed, offset=SAVED_AT).verdict == "identical"
    assert firstdiff.diff(whole, resumed, offset=0).verdict == "diverged"
    assert firstdiff.diff(whole, resumed, offset=100).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("forgets", "cause", "step", "says"),
    [
        ("generator", "random", 3, "get_rng_state"),
        ("optimizer", "code_path", 3, "Run B resumed without this optimizer state: 0.weight.step, 0.weight.exp_avg,"),
        ("buffers", "code_path", 3, "Run B resumed without these buffers: 2.running_mean"),
        ("scheduler", "argument", 5, "lr 0.005 against 0.01"),
        ("position", "argument", 3, "index = 3 against 0"),
    ],
)
def test_what_was_not_restored_is_named(runs, forgets, cause, step, says):
    report = firstdiff.diff(*runs(forgets))
    assert [(finding.cause, finding.step) for finding in report.findings] == [(cause, step)], str(report)
    assert says in " ".join(str(report).split())


SCRIPT = """
import os, sys, torch
torch.manual_seed(0)
model, data = torch.nn.Linear(4, 2), torch.randn(6, 3, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
first, stop, file = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
if first:
    for part, state in zip((model, optimizer), torch.load(file)):
        part.load_state_dict(state)
for step in range(first, 6):
    if step == stop:
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        os._exit(1)
    optimizer.zero_grad()
    model(data[step]).square().sum().backward()
    optimizer.step()
"""


def test_a_job_that_dies_and_is_restarted_is_one_run(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)

    def launch(first, stop):
        return shlex.join(map(str, jobs.python(tmp_path / "train.py", first, stop, tmp_path / "last.pt")))

    jobs.record(tmp_path / "whole", ["sh", "-c", launch(0, 6)])
    jobs.record(tmp_path / "restarted", ["sh", "-c", f"{launch(0, 4)} || {launch(4, 6)}"])
    report = firstdiff.diff(tmp_path / "whole", tmp_path / "restarted")
    assert (report.verdict, report.compared.steps, report.raw["offset"]) == ("identical", 6, 4)
    assert "cut short in step 4" in report.warnings[0]


def test_a_weight_that_is_changed_after_the_load_does_not_hide_the_offset(runs):
    report = firstdiff.diff(*runs("to leave the weights"))
    assert (report.raw["offset"], [f.b.op for f in report.findings]) == (SAVED_AT, ["aten::clamp_"]), str(report)


def train_by_hand(checkpoint, resumes, marks_steps, stop=STEPS):
    model, (inputs, labels) = mlp(), batches(STEPS)
    if resumes:
        model.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue())))
    for step in range(SAVED_AT if resumes else 0, stop):
        if step == SAVED_AT and not resumes:
            torch.save(model.state_dict(), checkpoint)
        model.zero_grad()
        nn.functional.cross_entropy(model(inputs[step]), labels[step]).backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad
        if marks_steps:
            firstdiff.step()
        firstdiff.watch("bias", model[0].bias)


def test_a_resume_with_no_optimizer_is_lined_up_by_what_it_loads(recorded):
    checkpoint = io.BytesIO()
    whole, resumed = (recorded(train_by_hand, checkpoint, resumes, True) for resumes in (False, True))
    for a, b, offset in ((whole, resumed, SAVED_AT), (resumed, whole, -SAVED_AT)):
        report = firstdiff.diff(a, b)
        assert (report.verdict, report.raw["offset"]) == ("identical", offset), str(report)


def test_a_resume_that_ends_no_step_cannot_be_lined_up(recorded):
    checkpoint = io.BytesIO()
    whole = recorded(train_by_hand, checkpoint, False, False, stop=STEPS - 1)
    report = firstdiff.diff(whole, recorded(train_by_hand, checkpoint, True, False))
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert any("Run B resumes from within the other run" in warning for warning in report.warnings)


def test_a_resumed_loader_with_another_seed_is_blamed_on_its_shuffle(recorded):
    checkpoint = io.BytesIO()

    def job(start, seed):
        model, (inputs, labels) = mlp(), batches(1, 32)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if start:
            model.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue())))
        rows = torch.utils.data.TensorDataset(inputs[0], labels[0])
        loader = torch.utils.data.DataLoader(rows, 8, shuffle=True, generator=torch.Generator().manual_seed(seed))
        for step, (x, y) in enumerate(loader):
            if step == 2 and not start:
                torch.save(model.state_dict(), checkpoint)
            if step >= start:
                learn(optimizer, model(x), y)

    report = firstdiff.diff(recorded(job, 0, 1), recorded(job, 2, 2))
    assert [finding.cause for finding in report.findings] == ["random"], str(report)


def train_with_a_scaler(checkpoint, start, saved_at, overflows=(1,), seed=None, clamps=False):
    """An update that overflows is skipped, so two steps start from the same weights."""
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if start:
        for part, state in zip((model, scaler), torch.load(io.BytesIO(checkpoint.getvalue())), strict=True):
            part.load_state_dict(state)
    if clamps:
        model[0].weight.data.clamp_(-0.1, 0.1)
    for step in range(start, 4):
        if step == saved_at and not start:
            torch.save([model.state_dict(), scaler.state_dict()], checkpoint)
        x = torch.randn(12, 8, generator=torch.Generator().manual_seed(step if seed is None else seed + step))
        optimizer.zero_grad()
        scaler.scale(model(x).norm() * (1e36 if step in overflows else 1.0)).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize(
    ("start", "fault", "cause", "confidence"),
    [
        (2, {"overflows": (1, 2)}, "argument", "high"),
        (2, {"clamps": True}, "code_path", "high"),
        # No tensor is left to tell the two steps apart.
        (1, {"seed": 10}, "random", "medium"),
        (2, {"seed": 10}, "random", "medium"),
    ],
)
def test_a_faulty_resume_is_lined_up_beside_a_skipped_update(recorded, start, fault, cause, confidence):
    checkpoint = io.BytesIO()
    whole = recorded(train_with_a_scaler, checkpoint, 0, start)
    report = firstdiff.diff(whole, recorded(train_with_a_scaler, checkpoint, start, start, **fault))
    found = [(finding.cause, finding.confidence) for finding in report.findings]
    assert (report.raw["offset"], found) == (start, [(cause, confidence)]), str(report)
    assert ("pass --offset" in " ".join(str(report).split())) == (confidence == "medium")


def test_a_count_that_was_restored_is_not_blamed_for_what_is_added_to_it(recorded):
    checkpoint = io.BytesIO()

    def job(start):
        model, (inputs, labels), count = mlp(), batches(), torch.tensor(0)
        model.register_buffer("count", count)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if start:
            model.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue())))
            count.add_(1)
        for step in range(start, 3):
            learn(optimizer, model(inputs[step]), labels[step])
            if step == 0:
                torch.save(model.state_dict(), checkpoint)

    report = firstdiff.diff(recorded(job, 0), recorded(job, 1))
    assert [(finding.b.op, finding.confidence) for finding in report.findings] == [("aten::add_", "high")], str(report)
