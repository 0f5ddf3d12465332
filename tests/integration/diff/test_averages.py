"""An average of the weights is a second model that looks like the first, and is updated between steps."""

import copy
import io

import torch
from scenario import adam, batches, learn, mlp, scenario

import firstdiff


@torch.no_grad()
def update(average, model):
    for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
        mean.lerp_(weight, 0.25)


def stored(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


@scenario("takes another tensor")
def test_the_wrong_model_is_evaluated(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer, average = adam(model), copy.deepcopy(model)
    for x, y in zip(inputs, labels, strict=True):
        learn(optimizer, model(x), y)
        update(average, model)
    evaluated = model if bad else average
    evaluated(inputs[0]).sum().item()  # finds: code_path at step 5


@scenario("takes another tensor")
def test_the_wrong_model_is_evaluated_under_another_implementation_of_the_optimizer(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer, average = torch.optim.SGD(model.parameters(), lr=0.1, foreach=bad), copy.deepcopy(model)
    learn(optimizer, model(inputs[0]), labels[0])
    update(average, model)
    (model if bad else average)(inputs[0]).sum().item()  # finds: code_path at step 1


@scenario("aten::copy_")
def test_a_state_that_is_not_loaded_is_blamed_on_the_load(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer, average = adam(model), copy.deepcopy(model)
    for step, (x, y) in enumerate(zip(inputs, labels, strict=True)):
        if step == 2:
            state, average = stored(average.state_dict()), mlp(seed=1)
            if not bad:
                average.load_state_dict(torch.load(io.BytesIO(state)))  # finds: code_path at step 2
        learn(optimizer, model(x), y)
        update(average, model)


CHECKPOINT = stored({"live": torch.linspace(0, 1, 8), "average": torch.linspace(0, 2, 8)})


@scenario("takes another tensor")
def test_another_tensor_of_one_checkpoint_is_no_other_file(bad):
    model, (inputs, labels) = mlp(), batches()
    gain = torch.load(io.BytesIO(CHECKPOINT))["live" if bad else "average"]
    learn(adam(model), model(inputs[0] * gain), labels[0])  # finds: code_path at step 0


@scenario()
def test_an_idle_optimizer_is_the_only_origin(bad):
    model, (inputs, labels) = mlp(), batches()
    body, head, average = adam(model[0]), adam(model[2], lr=0.5), copy.deepcopy(model)
    for x, y in zip(inputs, labels, strict=True):
        head.zero_grad()
        learn(body, model(x), y)
        if not bad:
            head.step()  # finds: code_path at step 0
        update(average, model)


def test_a_copy_of_older_weights_does_not_shift_a_resume(recorded):
    checkpoint = io.BytesIO()

    def job(start, scale):
        model, (inputs, labels) = mlp(), batches()
        optimizer, target = torch.optim.SGD(model.parameters(), lr=0.1), copy.deepcopy(model)
        if start:
            model.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue())))
        for step in range(start, len(inputs)):
            if step == 2 and not start:
                torch.save(model.state_dict(), checkpoint)
            target.load_state_dict(model.state_dict())
            learn(optimizer, model(inputs[step]) * scale, labels[step])

    report = firstdiff.diff(recorded(job, 0, 1.5), recorded(job, 2, 2.5))
    assert (report.raw["offset"], [finding.cause for finding in report.findings]) == (2, ["argument"]), str(report)


def train_with_an_idle_optimizer(steps, rate=0.25, scale=1.0):
    """Each step stays open past its update, and so holds what follows that."""
    model, (inputs, labels) = mlp(), batches()
    body, idle, average = adam(model[0]), adam(model[2]), copy.deepcopy(model)
    for step in range(steps):
        idle.zero_grad()
        learn(body, model(inputs[step]), labels[step])
        with torch.no_grad():
            average[0].weight.lerp_(model[0].weight, rate)
    stored(model[0].weight * scale)
    return idle


def test_what_follows_the_update_in_a_step_that_stays_open_is_compared(recorded):
    plain = recorded(train_with_an_idle_optimizer, 2)
    assert firstdiff.diff(plain, recorded(train_with_an_idle_optimizer, 3)).verdict == "identical"
    assert firstdiff.diff(plain, recorded(train_with_an_idle_optimizer, 3, rate=0.5)).verdict == "diverged"
    assert firstdiff.diff(plain, recorded(train_with_an_idle_optimizer, 2, scale=2.0)).verdict == "diverged"


def test_an_average_is_not_paired_with_a_model_that_ran_while_a_step_stayed_open(recorded):
    checkpoint = io.BytesIO()

    def job(start):
        maker, critic, (inputs, labels) = mlp(), torch.nn.Linear(4, 4), batches()
        average, optimizers = copy.deepcopy(maker), [torch.optim.SGD(m.parameters(), lr=0.1) for m in (maker, critic)]
        parts = torch.nn.ModuleList([maker, critic, average]).state_dict()
        for name, saved in torch.load(io.BytesIO(checkpoint.getvalue())).items() if start else ():
            parts[name].copy_(saved)
        for turn in range(start, 3):
            with torch.no_grad():
                made = maker(inputs[turn])
            learn(optimizers[1], critic(made), labels[turn])
            learn(optimizers[0], critic(maker(inputs[turn])), labels[turn])
            update(average, maker)
            if turn == 0:
                torch.save(parts, checkpoint)

    report = firstdiff.diff(recorded(job, 0), recorded(job, 1))
    assert (report.verdict, report.raw["offset"]) == ("identical", 2), str(report)


@scenario("aten::clone runs only in run B")
def test_an_average_that_starts_again_is_placed_at_its_copy(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer, average = adam(model), model[0].weight.detach().clone()
    for step, (x, y) in enumerate(zip(inputs, labels, strict=True)):
        if bad and step == 3:
            average = model[0].weight.detach().clone()  # finds: code_path at step 3
        learn(optimizer, model(x), y)
        average.lerp_(model[0].weight.detach(), 0.1).sum().item()


@scenario("aten::lerp_")
def test_an_update_that_is_moved_across_the_end_of_a_step_is_placed_at_the_earlier_call(bad):
    model, (inputs, labels), average = mlp(), batches(), torch.zeros(24, 8)
    for is_late in (False, True):
        if is_late:
            learn(adam(model), model(inputs[0]), labels[0])
        if is_late == bad:
            average.lerp_(model[0].weight.detach(), 0.25)  # finds: code_path at step 0
    stored(average)


def train_with_statistics(steps, restarts_at, repeats):
    model, (inputs, labels) = mlp(torch.nn.BatchNorm1d(24)), batches()
    for step in range(steps):
        if step == restarts_at:
            state, model = stored(model.state_dict()), mlp(torch.nn.BatchNorm1d(24))
            model.load_state_dict(torch.load(io.BytesIO(state)))
        for _ in range(repeats):
            logits = model(inputs[step])
        torch.nn.functional.cross_entropy(logits, labels[step]).backward()


def test_a_count_that_is_saved_and_loaded_again_is_no_other_data(recorded):
    report = firstdiff.diff(recorded(train_with_statistics, 3, None, 2), recorded(train_with_statistics, 3, 1, 1))
    assert [(finding.cause, finding.kind) for finding in report.findings] == [("code_path", "fault")], str(report)


@scenario("takes another tensor")
def test_turns_of_a_loop_are_told_apart_across_a_checkpoint(bad):
    model, (inputs, labels), kept = mlp(), batches(), []

    def train(steps):
        for step in steps:
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs[step]), labels[step]).backward()
            for weight in model.parameters():
                weight.data.sub_(weight.grad, alpha=0.1)
            kept.append(model[0].weight.detach().clone())  # finds: code_path at step 0

    if bad:
        train(range(3))
    else:
        train(range(2))
        model.load_state_dict(torch.load(io.BytesIO(stored(model.state_dict()))))
        train([2])
    kept[1 if bad else 2].sum().item()


@scenario("aten::copy_")
def test_a_count_that_is_not_loaded_is_blamed_on_the_load(bad):
    model, (inputs, labels), state = mlp(), batches(), torch.load(io.BytesIO(stored(torch.tensor(3))))
    count = torch.tensor(0)
    if not bad:
        count.copy_(state)  # finds: code_path at step 0
    learn(adam(model), model(inputs[0] * (count + 1)), labels[0])


def test_models_that_are_taken_for_each_other_give_no_finding_where_state_agrees(recorded):
    def job(bad, reaches_state):
        teacher, model, (inputs, labels) = mlp(seed=1), mlp(), batches()
        model = torch.nn.Sequential(model) if bad else model
        optimizer, average = adam(model), copy.deepcopy(model)
        for x, y in zip(inputs, labels, strict=True):
            with torch.no_grad():
                average(x)
                target = teacher(x)
            learn(optimizer, model(x) + target, y)
            update(average, model)
        weight = next(model.parameters()).data
        stored(weight.to(torch.bfloat16 if bad and not reaches_state else torch.half))
        learn(optimizer, model(inputs[0]) * (2.0 if bad and reaches_state else 3.0), labels[0])

    for reaches_state in (False, True):
        report = firstdiff.diff(recorded(job, False, reaches_state), recorded(job, True, reaches_state))
        assert [(finding.cause, finding.step) for finding in report.findings] == [("argument", 5)], str(report)
