"""A step is one update, however a job arranges it. Where steps cannot be lined up, no cause is named."""

import copy
import io
import multiprocessing
import os
import threading

import pytest
import torch
from scenario import STEPS, adam, batches, learn, mlp
from torch import nn
from torch.nn import functional as F

import firstdiff
from firstdiff._record.models import Models


def headline(report):
    return " ".join(str(report).split()).split(" A is ")[0]


def causes(report):
    return [(finding.cause, finding.step) for finding in report.findings]


def arranged(how, gain=1.0):
    """From step 3 on the batch is scaled, by the op that follows the update most closely."""
    model, (inputs, labels) = mlp(), batches()
    weights = list(model.parameters())
    parts = {"two": [weights[2:], weights[:2]], "each": [[weight] for weight in weights]}
    parts["logged"] = parts["two"]
    optimizers = [torch.optim.Adam(part) for part in parts.get(how, parts["each"] if "hook" in how else [weights])]
    replaced = torch.optim.Adam(weights) if how == "replaced" else None
    for weight, optimizer in zip(weights, optimizers, strict=False) if "hook" in how else ():
        if how == "hooks" or weight.ndim == 2:
            weight.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step() or own.zero_grad())
    for step in range(STEPS):
        if how == "idle":
            optimizers[0].step()
        x = inputs[step] * (gain if step >= 3 else 1.0)
        F.cross_entropy(model(x), labels[step]).backward()
        for optimizer in {"hooks": [], "some hooks": optimizers[1::2]}.get(how, optimizers):
            optimizer.step()
            if how in ("each", "logged"):
                with torch.set_grad_enabled(how == "logged"):
                    model(inputs[0])
        model.zero_grad()
    del replaced


@pytest.mark.parametrize("how", ["two", "each", "logged", "hooks", "some hooks", "idle", "replaced"])
def test_the_arrangement_of_optimizers_moves_no_step(recorded, how):
    plain = recorded(arranged, "one")
    report = firstdiff.diff(plain, recorded(arranged, how))
    assert (report.verdict, report.compared.steps, report.warnings) == ("identical", STEPS, []), str(report)
    assert causes(firstdiff.diff(plain, recorded(arranged, how, gain=2.0))) == [("argument", 3)]


def test_an_optimizer_that_never_steps_moves_no_finding(recorded):
    def job(gain):
        model, (inputs, labels) = mlp(), batches()
        optimizer, _unused = adam(model[0]), adam(model[2])
        for step in range(STEPS):
            learn(optimizer, model(inputs[step] * (gain if step >= 3 else 1.0)), labels[step])

    assert causes(firstdiff.diff(recorded(job, 1.0), recorded(job, 2.0))) == [("argument", 3)]


def test_parameters_are_not_named_anew_for_each_optimizer(recorded, monkeypatch):
    def count_namings(layers):
        namings.clear()
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
        optimizers = [torch.optim.SGD([weight]) for weight in model.parameters()]
        for _ in range(2):
            model(torch.ones(2)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        counts.append(len(namings))

    namings, counts, name = [], [], Models._named
    monkeypatch.setattr(Models, "_named", lambda *args: namings.append(args) or name(*args))
    for layers in (3, 30):
        recorded(count_namings, layers)
    assert counts[0] == counts[1]


def test_a_range_of_steps_counts_updates(tmp_path):
    for how in ("one", "two", "hooks"):
        with firstdiff.record(tmp_path / how, steps="2:4"):
            arranged(how)
        report = firstdiff.diff(tmp_path / "one", tmp_path / how)
        assert (report.verdict, report.compared.steps, report.warnings) == ("identical", 2, []), str(report)


def test_gradients_that_are_set_by_hand_make_steps(recorded):
    def job():
        weight = torch.ones(4)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for _ in range(3):
            weight.grad = weight * 2
            optimizer.step()

    assert firstdiff.diff(recorded(job), recorded(job)).compared.steps == 3


def test_a_second_call_after_one_backward_pass_is_the_only_finding(recorded):
    def job(calls):
        model, (inputs, labels) = mlp(), batches()
        optimizer = adam(model)
        for step in range(STEPS):
            learn(optimizer, model(inputs[step]), labels[step])
            for _ in range(calls if step == 1 else 0):
                optimizer.step()

    report = firstdiff.diff(recorded(job, 0), recorded(job, 2))
    assert ([finding.cause for finding in report.findings], report.raw["lengths"]) == (["code_path"], None), str(report)


def resumable(checkpoint, resumes, allocate):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    if resumes:
        allocate(model, optimizer)
        for part, state in zip((model, optimizer), checkpoint, strict=True):
            part.load_state_dict(state)
    for step in range(2 * resumes, STEPS):
        learn(optimizer, model(inputs[step]), labels[step])
        if step == 1:
            checkpoint += copy.deepcopy([model.state_dict(), optimizer.state_dict()])


def allocate_by_hand(model, optimizer):
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()


def allocate_after_warming_up(model, optimizer):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    torch.autograd.grad(model(torch.ones(8)).sum(), model[0].weight)
    get_optimizer_state_dict(model, optimizer)


@pytest.mark.parametrize("allocate", [allocate_by_hand, allocate_after_warming_up])
def test_a_call_that_allocates_state_is_no_step(recorded, allocate):
    checkpoint = []
    report = firstdiff.diff(*(recorded(resumable, checkpoint, resumes, allocate) for resumes in (False, True)))
    assert (report.verdict, report.raw["offset"]) == ("identical", 2), str(report)
    assert headline(report).endswith("run A has steps 0 to 4 and run B steps 2 to 4")


def test_an_update_that_a_scaler_skips_ends_its_step(recorded):
    def job(overflows, gain=1.0):
        model, (inputs, labels) = mlp(), batches()
        optimizers, scaler = [adam(model[0]), adam(model[2])], torch.amp.GradScaler("cpu")
        for step in range(STEPS):
            model.zero_grad()
            loss = F.cross_entropy(model(inputs[step] * (gain if step >= 3 else 1.0)), labels[step])
            scaler.scale(loss * (1e38 if overflows and step == 1 else 1.0)).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()

    skips = recorded(job, True)
    assert causes(firstdiff.diff(skips, recorded(job, True, gain=2.0))) == [("argument", 3)]
    report = firstdiff.diff(recorded(job, False), skips)
    assert (causes(report), report.compared.steps) == ([("argument", 1)], STEPS), str(report)


def gan(checkpoint, resumes=False, gain=1.0, shown=1.0):
    torch.manual_seed(0)
    maker, critic, real = nn.Linear(8, 8), nn.Linear(8, 1), batches()[0]
    average = copy.deepcopy(maker).requires_grad_(False)
    parts = [maker, critic, average, adam(maker), adam(critic)]
    for part, state in zip(parts, torch.load(io.BytesIO(checkpoint.getvalue())), strict=True) if resumes else ():
        part.load_state_dict(state)
    for turn in range(2 * resumes, STEPS):
        noise = real[turn].flip(0) * (gain if turn >= 3 else 1.0)
        parts[4].zero_grad()
        (critic(maker(noise).detach()).mean() - critic(real[turn]).mean()).backward()
        parts[4].step()
        parts[3].zero_grad()
        (-critic(maker(noise)).mean()).backward()
        parts[3].step()
        with torch.no_grad():
            average.weight.lerp_(maker.weight, 0.1)
            (maker.bias * (shown if turn == 2 else 1.0)).tolist()
        if turn == 1 and not checkpoint.tell():
            torch.save([part.state_dict() for part in parts], checkpoint)


def test_optimizers_that_take_turns_make_a_step_each(recorded):
    checkpoint = io.BytesIO()
    whole = recorded(gan, checkpoint)
    assert causes(firstdiff.diff(whole, recorded(gan, io.BytesIO(), gain=2.0))) == [("argument", 6)]
    report = firstdiff.diff(whole, recorded(gan, checkpoint, resumes=True))
    assert (report.verdict, report.raw["offset"], report.compared.steps) == ("identical", 4, 6), str(report)


def test_what_follows_an_update_is_compared_though_one_run_still_awaited_an_optimizer(recorded):
    checkpoint = io.BytesIO()
    whole = recorded(gan, checkpoint)
    report = firstdiff.diff(whole, recorded(gan, checkpoint, resumes=True, shown=2.0))
    assert [finding.cause for finding in report.findings] == ["argument"], str(report)


def skipping(skipped=(), steps=STEPS, by_hand=False):
    model, (inputs, labels) = mlp(), batches()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(steps):
        model.zero_grad()
        F.cross_entropy(model(inputs[step]), labels[step]).backward()
        if by_hand:
            for weight in model.parameters():
                weight.data = weight.data.add(weight.grad, alpha=-0.5)
        elif step not in skipped:
            optimizer.step()


@pytest.mark.parametrize("skipped", [(2,), (2, 3, 4), (4,), range(STEPS)])
def test_an_update_that_is_left_out_is_the_only_finding(recorded, skipped):
    runs = recorded(skipping), recorded(skipping, skipped)
    for a, b in (runs, runs[::-1]):
        report = firstdiff.diff(a, b)
        assert causes(report) == [("code_path", skipped[0])], str(report)
        assert "without an update" in report.findings[0].summary


def test_updates_by_hand_are_not_taken_for_missing_ones(recorded):
    report = firstdiff.diff(recorded(skipping), recorded(skipping, by_hand=True))
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "cannot be lined up" in headline(report)


def test_the_headline_gives_both_lengths(recorded):
    def generate(calls):
        model = mlp()
        with torch.no_grad():
            for x in batches()[0][:calls]:
                model(x)

    report = firstdiff.diff(recorded(skipping, steps=3), recorded(skipping))
    assert (report.verdict, report.raw["lengths"]) == ("identical", {"unit": "steps", "a": [0, 3], "b": [0, 5]})
    assert headline(report).endswith("run A has steps 0 to 2 and run B steps 0 to 4")
    report = firstdiff.diff(recorded(skipping, steps=3, by_hand=True), recorded(skipping, by_hand=True))
    assert report.verdict == "inconclusive"
    assert headline(report).endswith("run A has 3 and run B 5 backward passes")
    report = firstdiff.diff(recorded(generate, 4), recorded(generate, 2))
    assert report.verdict == "identical"
    assert headline(report).endswith("run A has 4 and run B 2 model outputs")


def after_trial(trial, rate=0.01):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model, lr=rate)
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    if trial:
        tried = {"copy": copy.deepcopy(model), "other": mlp(seed=1), "itself": model}[trial]
        trying = optimizer if tried is model else adam(tried)
        for step in range(3):
            trying.param_groups[0]["lr"] = 10.0**-step
            learn(trying, tried(inputs[-step - 1]), labels[-step - 1])
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    for step in range(STEPS):
        learn(optimizer, model(inputs[step]), labels[step])


@pytest.mark.parametrize("trial", ["copy", "other", "itself"])
def test_a_rate_finder_is_no_cause(recorded, trial):
    plain, other_rate = recorded(after_trial, None), recorded(after_trial, trial, rate=0.02)
    report = firstdiff.diff(plain, recorded(after_trial, trial))
    assert (report.verdict, report.raw["offset"]) == ("identical", -3), str(report)
    report = firstdiff.diff(plain, other_rate)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "--offset -3" in " ".join(report.warnings)
    assert causes(firstdiff.diff(plain, other_rate, offset=-3)) == [("argument", 0)]


def test_threads_that_each_train_are_not_lined_up(recorded):
    def job(order):
        models, turns, (inputs, labels) = [mlp(seed=0), mlp(seed=1)], [threading.Event(), threading.Event()], batches()

        def train(number):
            turns[number].wait()
            optimizer = adam(models[number])
            for step in range(2):
                learn(optimizer, models[number](inputs[step]), labels[step])

        threads = [threading.Thread(target=train, args=(number,)) for number in range(2)]
        for thread in threads:
            thread.start()
        for number in order:
            turns[number].set()
            threads[number].join()

    report = firstdiff.diff(recorded(job, (0, 1)), recorded(job, (1, 0)))
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "several threads" in " ".join(report.warnings)


def sweep(*settings):
    """The workers are all there from the start, and run in the order given."""

    def work(seed, rate, turn):
        turn.wait()
        model, (inputs, labels) = mlp(seed=seed), batches()
        optimizer = adam(model, lr=rate)
        for step in range(2):
            learn(optimizer, model(inputs[step]), labels[step])

    context = multiprocessing.get_context("fork")
    turns = [context.Event() for _ in settings]
    workers = [context.Process(target=work, args=(*each, turn)) for each, turn in zip(settings, turns, strict=True)]
    for worker in workers:
        worker.start()
    for worker, turn in zip(workers, turns, strict=True):
        turn.set()
        worker.join()


def test_workers_pair_by_what_they_compute(recorded):
    adam(mlp())  # The first optimizer's imports are slow, and each worker would repeat them.
    first = recorded(sweep, (0, 0.1), (1, 0.1), (2, 0.1))
    assert firstdiff.diff(first, recorded(sweep, (2, 0.1), (0, 0.1), (1, 0.1))).verdict == "identical"
    assert causes(firstdiff.diff(first, recorded(sweep, (2, 0.1), (1, 0.2), (0, 0.1)))) == [("argument", 0)]
    report = firstdiff.diff(first, recorded(sweep, (4, 0.1), (0, 0.1), (3, 0.1)))
    assert (report.verdict, report.findings) == ("inconclusive", [])


def test_a_process_that_leaves_by_os_exit_keeps_its_ops(recorded):
    def job(gain):
        if (child := os.fork()) == 0:
            model = mlp()
            for x in (batches()[0][0], batches()[0][1] * gain):
                model(x)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

    first = recorded(job, 1.0)
    assert firstdiff.diff(first, recorded(job, 1.0)).verdict == "identical"
    assert firstdiff.diff(first, recorded(job, 2.0)).verdict == "diverged"
