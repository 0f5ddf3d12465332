"""Each sentence of a finding is true of both runs, and what merely follows from an origin is none."""

import importlib.util

import numpy as np
import torch
from scenario import STEPS, adam, batches, diagnose, learn, mlp, scenario
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import firstdiff


def text_of(report):
    return " ".join(str(report).split())


def bigram_model():
    return nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 9))


# Differences that go through Python.


@scenario("What Python supplies at .* also differs, from step 0")
def test_a_score_that_python_gives_to_sampled_text(bad):
    model, (inputs, _) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        logits = model(inputs[step]) * (4.0 if bad else 1.0)  # finds: argument at step 0
        words = torch.multinomial(logits.softmax(-1), 5, replacement=True)
        scores = torch.tensor([[2.0 ** row.count(0)] for row in words.tolist()])
        learn(optimizer, logits * scores, words[:, 0])


@scenario("confidence: medium")
def test_one_bad_batch_after_predictions_were_logged(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        x = torch.from_numpy(inputs.numpy()[step] * (1 + (bad and step == 2)))  # finds: input at step 2
        logits = model(x) * (4.0 if bad else 1.0)  # finds: argument at step 0
        logits.tolist()
        learn(optimizer, logits, labels[step])


@scenario("max = 9 against -9.* goes to Python.* confidence: medium")
def test_an_origin_that_reaches_training_only_through_an_old_episode(bad):
    model, episodes = mlp(), []
    optimizer = adam(model)
    for step in range(8):
        with torch.no_grad():
            values = torch.randn(12, 4).clamp(max=-9 if bad and step == 1 else 9)  # finds: argument at step 1
        episodes.append(np.eye(8, dtype=np.float32)[values.argmax(-1).tolist()])
        learn(optimizer, model(torch.from_numpy(episodes[max(step - 4, 0)])), torch.arange(12) % 4)


@scenario()
def test_episodes_that_end_when_an_action_says_so(bad):
    model = bigram_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        tokens = [1]
        while len(tokens) < 4 or tokens[-1] > 1:
            logits = model(torch.tensor(tokens[-1:])).detach() / (9.0 if bad else 0.9)  # finds: argument at step 0
            tokens.append(int(torch.multinomial(logits.softmax(-1), 1)))
        learn(optimizer, model(torch.tensor(tokens[:-1])) * len(tokens), torch.tensor(tokens[1:]))


@scenario()
def test_a_weight_and_a_rate_that_adapt_to_the_loss(bad):
    model, (inputs, labels), weight = mlp(), batches(), 1.0
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.03)
    for _ in range(8):
        loss = F.cross_entropy(model(inputs[0]) / (1 + 3 * bad), labels[0])  # finds: argument at step 0
        optimizer.zero_grad()
        (loss * weight).backward()
        optimizer.step()
        weight = 1 + (loss.item() - 1.3) ** 2
        plateau.step(loss.item())


@scenario("this may follow from that. = confidence: medium")
def test_logged_figures_do_not_explain_other_data(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model, lr=0.3 if bad else 0.01)
    for step in range(STEPS):
        batch = torch.from_numpy(inputs[step].numpy() + (bad and step > 2))  # finds: input at step 3
        logits = model(batch)
        learn(optimizer, logits, labels[step])  # finds: argument at step 0
        logits.mean().item(), (logits.argmax(-1) == labels[step]).sum().item()


def test_a_logged_time_explains_nothing(recorded):
    def job(bad):
        model, (inputs, labels) = mlp(), batches()
        optimizer = adam(model)
        for step in range(STEPS):
            (torch.tensor([0.3, 0.9 if bad else 0.2]) / 2).tolist()
            batch = torch.from_numpy(inputs[step].numpy() + (bad and step > 2))  # finds: input at step 3
            learn(optimizer, model(batch), labels[step])

    assert diagnose(recorded, job).raw["findings"][0]["confidence"] == "high"


# One origin, one finding.


@scenario("run B made 2 draws that run A did not, the first by aten::randn")
def test_tokens_that_are_equal_by_chance_do_not_pair_other_turns(bad):
    model, token = bigram_model(), torch.tensor([0])
    for turn in range(150):
        for _ in range(2 * (bad and turn == 40)):
            torch.randn(1)
        token = torch.multinomial(model(token).detach().softmax(-1), 1)[0]  # finds: random at step 0


@scenario()
def test_inputs_and_labels_of_one_batch(bad):
    model, source = mlp(), np.random.default_rng(int(bad))
    optimizer = adam(model)
    for _ in range(STEPS):
        inputs = torch.from_numpy(source.random((12, 8), np.float32))  # finds: input at step 0
        labels = torch.from_numpy(source.integers(4, size=12))
        learn(optimizer, model(inputs), labels)


def test_a_loader_that_keeps_its_last_batch_and_is_read_ahead(recorded):
    def job(bad):
        model, samples = mlp(nn.Dropout(0.1)), [(torch.randn(8), i % 4) for i in range(30)]
        optimizer, loader = adam(model), DataLoader(samples, 12, shuffle=True, drop_last=bad)
        for inputs, labels in [batch for _ in range(4) for batch in loader][:6]:
            learn(optimizer, model(inputs), labels)

    assert len(firstdiff.diff(recorded(job, False), recorded(job, True)).findings) == 1


# Claims about the other run.


@scenario("the line runs aten::sin once in run A and 2 times in run B")
def test_a_line_that_both_runs_have(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        batch = inputs[step]
        for _ in range(1 + bad):
            batch = batch.sin()  # finds: code_path at step 0
        learn(optimizer, model(batch), labels[step])


@scenario(r"Run A runs the forward op too, but not this part of its backward; look for detach\(\)")
def test_a_target_that_is_not_detached(bad):
    model, (inputs, _) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        target = model(-inputs[step])
        optimizer.zero_grad()
        F.mse_loss(model(inputs[step]), target if bad else target.detach()).backward()  # finds: code_path at step 0
        optimizer.step()


@scenario("aten::sub takes another tensor in each run: the results of two different calls of aten::tanh")
def test_swapped_operands(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        pair = [value.tanh() for value in (model(inputs[step]), inputs[step][:, :4])]
        learn(optimizer, pair[bad] - pair[not bad], labels[step])  # finds: code_path at step 0


@scenario("end = 12 against 10")
def test_a_slice_that_takes_everything_in_one_run(bad):
    model, (inputs, _) = mlp(), batches()
    optimizer, batch = adam(model), inputs[0].clone()
    for _ in range(STEPS):
        logits = model(batch[: 10 if bad else 12])  # finds: argument at step 0
        learn(optimizer, logits, logits.argmax(-1))


@scenario("run B made at least 16 draws that run A did not, one by aten::rand")
def test_more_extra_draws_than_are_searched_for(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(20):
        if bad:
            torch.rand(1)
        learn(optimizer, model(inputs[0]), labels[0])
    learn(optimizer, model(torch.randn(12, 8)), labels[0])  # finds: random at step 20


# The useful thing.


@scenario("aten::div then divides by 12 against 11.* the gradients and weights agree to rounding")
def test_a_count_is_given_where_it_is_used(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(STEPS):
        count = (labels[step][int(bad) :] >= 0).sum()  # finds: argument at step 0
        optimizer.zero_grad()
        (F.cross_entropy(model(inputs[step]), labels[step], reduction="sum") / count).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def test_the_loss_is_that_of_the_whole_step(recorded):
    totals = []

    def job(parts):
        model, (inputs, labels) = mlp(), batches()
        losses = [F.cross_entropy(model(inputs[0][i::parts]), labels[0][i::parts]) for i in range(parts)]
        for loss in losses:
            loss.backward()
        adam(model).step()
        totals.append(sum(losses).item())

    runs = recorded(job, 2), recorded(job, 3)
    for options in ({}, {"boundaries": True}):
        report = firstdiff.diff(*runs, **options)
        assert np.allclose([report.raw["loss"]["a"], report.raw["loss"]["b"]], totals)
        assert "Only the loss moved" not in text_of(report)


def test_nothing_is_said_of_a_loss_that_the_runs_lack(recorded):
    report = firstdiff.diff(*(recorded(lambda seed=seed: mlp(seed=seed)(torch.ones(8))) for seed in (0, 1)))
    assert report.verdict == "diverged" and "loss" not in text_of(report).replace("test_nothing_is_said_of_a_loss", "")
    assert not report.raw["loss_agrees"]


def test_the_line_of_a_library_that_runs_the_loop_is_underlined(recorded, tmp_path):
    source = tmp_path / "site-packages" / "loops.py"
    source.parent.mkdir()
    source.write_text(
        "def fit(model, optimizer, batch, scale):\n"
        "    loss = model(batch).sum() * scale\n"
        "    loss.backward()\n"
        "    optimizer.step()\n"
    )
    spec = importlib.util.spec_from_file_location("loops", source)
    loops = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loops)

    def job(scale):
        model = mlp()
        loops.fit(model, adam(model), torch.ones(8), scale)

    text = text_of(firstdiff.diff(recorded(job, 2), recorded(job, 3)))
    assert "loops.py:2 in fit 2 | loss = model(batch).sum() * scale | ^^^" in text
    assert "= from: " in text and "loops.fit(model" in text
