"""`argument` and `code_path`: the program told PyTorch something else."""

import torch
from scenario import STEPS, adam, batches, learn, mlp, scenario
from torch import nn
from torch.nn import functional as F

import firstdiff


@scenario("lr 0.125 against 0.025")
def test_learning_rate(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.9)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.025 if bad and step >= 2 else 0.125
        learn(optimizer, model(inputs[step]), labels[step])  # finds: argument at step 2


@scenario("weight_decay 0 against 0.1")
def test_weight_decay_that_adds_an_op(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model, weight_decay=0.1 if bad else 0)
    for step in range(STEPS):
        learn(optimizer, model(inputs[step]), labels[step])  # finds: code_path at step 0


@scenario("eps = 1e-05 against 0.001")
def test_one_epsilon_in_several_layers(bad):
    norms = [nn.LayerNorm(24, eps=1e-3 if bad else 1e-5) for _ in range(2)]
    model, (inputs, labels) = mlp(*norms), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        hidden = norms[0](model[0](inputs[step]))  # finds: argument at step 0
        hidden = norms[1](hidden.tanh())
        learn(optimizer, model[-1](hidden), labels[step])


@scenario("0.9 against 0.8")
def test_dropout_rate(bad):
    model, (inputs, labels) = mlp(nn.Dropout(0.2 if bad else 0.1)), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        logits = model(inputs[step])  # finds: argument at step 0
        learn(optimizer, logits, labels[step])


@scenario("float32 against bfloat16")
def test_autocast(bad):
    model, (inputs, labels) = mlp(nn.LayerNorm(24), nn.Linear(24, 24), nn.GELU()), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        with torch.autocast("cpu", torch.bfloat16, enabled=bad and step >= 1):
            logits = model(inputs[step])  # finds: argument at step 1
            loss = F.cross_entropy(logits, labels[step])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@scenario("float32 against float64")
def test_a_model_in_another_dtype(bad):
    dtype = torch.float64 if bad else torch.float32
    model, (inputs, labels) = mlp().to(dtype), batches()  # finds: argument at step 0
    optimizer = adam(model)
    for step in range(STEPS):
        learn(optimizer, model(inputs[step].to(dtype)), labels[step])


@scenario("bfloat16")
def test_a_round_trip_through_a_short_dtype(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        logits = model(inputs[step])
        logits = logits.bfloat16().float() if bad else logits  # finds: argument at step 0
        learn(optimizer, logits, labels[step])


@scenario("index = 3 against 2")
def test_a_repeated_batch(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        index = step - 1 if bad and step >= 3 else step
        logits = model(inputs[index])  # finds: argument at step 3
        learn(optimizer, logits, labels[index])


@scenario(r"\[12, 8\] against float32\[10, 8\]")
def test_batch_size(bad):
    model, (inputs, labels) = mlp(nn.Dropout(0.1)), batches()
    optimizer = adam(model)
    rows = 10 if bad else 12
    for step in range(STEPS):
        logits = model(inputs[step, :rows])  # finds: argument at step 0
        loss = F.cross_entropy(logits, labels[step, :rows]) + logits.square().mean() / rows
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@scenario("reduction")
def test_loss_reduction(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    reduction = "sum" if bad else "mean"
    for step in range(STEPS):
        loss = F.cross_entropy(model(inputs[step]), labels[step], reduction=reduction)  # finds: argument at step 0
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@scenario("True against False")
def test_batch_norm_left_in_eval_mode(bad):
    model, (inputs, labels) = mlp(nn.BatchNorm1d(24), nn.Dropout(0.1)), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        model[2].train(not bad or step < 2)
        logits = model(inputs[step])  # finds: argument at step 2
        learn(optimizer, logits, labels[step])


@scenario("2 against 3")
def test_a_wrong_backward_function(bad):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * (3 if bad else 2)  # finds: argument at step 0

    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        learn(optimizer, Double.apply(model(inputs[step])), labels[step])


@scenario("aten::gelu.*aten::relu")
def test_another_activation(bad):
    model, (inputs, labels) = mlp(nn.Linear(24, 24)), batches()
    optimizer = adam(model)
    activation = F.relu if bad else F.gelu
    for step in range(STEPS):
        hidden = activation(model[0](inputs[step]))  # finds: code_path at step 0
        hidden = activation(model[2](hidden))
        learn(optimizer, model[3](hidden), labels[step])


@scenario("runs only in run B.*call zero_grad")
def test_gradients_that_are_not_cleared(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        if not (bad and step == 3):
            optimizer.zero_grad()
        F.cross_entropy(model(inputs[step]), labels[step]).backward()  # finds: code_path at step 3
        optimizer.step()


@scenario("runs only in run B")
def test_an_extra_term_in_the_loss(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        loss = F.cross_entropy(model(inputs[step]), labels[step])
        if bad and step >= 1:
            penalty = sum(weight.square().sum() for weight in model.parameters())  # finds: code_path at step 1
            loss = loss + 0.01 * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@scenario("runs only in run B")
def test_gradient_clipping(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[step]), labels[step]).backward()
        if bad:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)  # finds: code_path at step 0
        optimizer.step()


@scenario("only in run A")
def test_dropout_left_off_is_one_finding_with_the_draws_that_it_shifts(bad):
    model, (inputs, labels) = mlp(nn.Dropout(0.2)), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        model.train(not bad or step < 2)
        noise = 0.1 * torch.randn(12, 8)
        logits = model(inputs[step] + noise)  # finds: code_path at step 2
        learn(optimizer, logits, labels[step])


@scenario("runs aten::mm 2 times in run A and once in run B.*look for detach")
def test_a_detached_branch(bad):
    model, (inputs, labels) = mlp(nn.Linear(24, 24)), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        hidden = model[0](inputs[step])
        branch = model[2](hidden.detach() if bad else hidden)  # finds: code_path at step 0
        learn(optimizer, model[3](hidden + branch), labels[step])


@scenario("takes another tensor")
def test_the_wrong_variable(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        raw = model[0](inputs[step])
        squashed = raw.tanh()
        logits = model[2](raw if bad else squashed) + squashed[:, :4]  # finds: code_path at step 0
        learn(optimizer, logits, labels[step])


@scenario("strides")
def test_a_missing_transpose(bad):
    model, (inputs, labels) = mlp(nn.Linear(24, 24)), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        weight = model[2].weight if bad else model[2].weight.t()  # finds: code_path at step 0
        learn(optimizer, model[3](model[0](inputs[step]) @ weight), labels[step])


@scenario()
def test_a_frozen_layer(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        model[0].requires_grad_(not bad or step < 2)
        learn(optimizer, model(inputs[step]), labels[step])  # finds: code_path at step 2


@scenario("0.99 against 0.9")
def test_an_average_of_the_weights_that_is_never_called(bad):
    model, average, (inputs, labels) = mlp(), mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        learn(optimizer, model(inputs[step]), labels[step])
        for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
            kept.data.mul_(0.9 if bad else 0.99).add_(weight.data, alpha=0.01)  # finds: argument at step 1


@scenario("the same tensors in another order")
def test_a_list_in_another_order(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        hidden = model[0](inputs[step])
        parts = [hidden[:, :8].tanh(), hidden[:, 8:16].exp(), hidden[:, 16:].relu()]
        joined = torch.cat(parts[::-1] if bad else parts, 1)  # finds: code_path at step 0
        learn(optimizer, model[2](joined), labels[step])


@scenario("runs only in run A")
def test_unscaling_after_clipping_is_one_finding(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer, scaler = adam(model), torch.amp.GradScaler("cpu")
    for step in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(inputs[step]), labels[step])).backward()
        if not bad:
            scaler.unscale_(optimizer)  # finds: code_path at step 0
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()


@scenario()
def test_gradient_accumulation_against_one_large_batch(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer, parts = adam(model), 2 if bad else 1
    for step in range(STEPS):
        optimizer.zero_grad()
        for x, y in zip(inputs[step].chunk(parts), labels[step].chunk(parts), strict=True):  # finds: argument at step 0
            (F.cross_entropy(model(x), y) / parts).backward()
        optimizer.step()


@scenario("steps with lr 0.[45] against 0.[45]")
def test_each_optimizers_settings_meet_their_own(bad):
    model, (inputs, labels) = mlp(), batches()
    body, head = adam(model[0]), adam(model[2], lr=0.4 if bad else 0.5)
    for x, y in zip(inputs, labels, strict=True):
        head.zero_grad()
        learn(body, model(x), y)
        head.step()  # finds: argument at step 0


@scenario("0.[45] against 0.[45]")
def test_a_logged_clock_reading_explains_no_argument(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for x, y in zip(inputs, labels, strict=True):
        logits = model(x)
        torch.stack([logits.detach().mean() * 0, torch.tensor(2.5 if bad else 2.0)]).tolist()
        learn(optimizer, logits * (0.5 if bad else 0.4), y)  # finds: argument at step 0


@scenario("betas")
def test_a_setting_comes_before_the_implementation(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model, betas=(0.8 if bad else 0.9, 0.999), foreach=bad)
    learn(optimizer, model(inputs[0]), labels[0])  # finds: argument at step 0


@scenario()
def test_a_logged_clock_reading_explains_no_data(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step, (x, y) in enumerate(zip(inputs, labels, strict=True)):
        y = torch.tensor([0] * len(y)) if bad and step == 2 else torch.tensor([1] * len(y))  # finds: input at step 2
        logits = model(x)
        learn(optimizer, logits, y)
        torch.stack([logits.detach().mean(), torch.tensor(2.5 if bad else 2.0)]).tolist()


def test_a_sum_with_its_terms_swapped_hides_no_argument(recorded):
    def job(residual):
        model, (inputs, labels) = mlp(), batches()
        optimizer = adam(model)
        for x, y in zip(inputs, labels, strict=True):
            learn(optimizer, residual(model(x)), y)

    before = recorded(job, lambda x: x + x.tanh() * 0.5)
    after = recorded(job, lambda h: h.tanh() * 0.6 + h)
    report = firstdiff.diff(before, after)
    assert [finding.cause for finding in report.findings] == ["argument"], str(report)


@scenario()
def test_slices_that_were_made_long_ago_are_one_origin(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer, rows = adam(model), inputs.flatten(0, 1)
    ahead = [rows[8 * step + bad : 8 * step + 8 + bad] for step in range(STEPS)]  # finds: argument at step 0
    for x, y in zip(ahead, labels, strict=True):
        first, _ = x.chunk(2)
        learn(optimizer, model(first), y[:4])


@scenario()
def test_a_wrapped_model_with_its_parameters_in_another_order(bad):
    model, (inputs, labels) = mlp(nn.Linear(24, 24), nn.Linear(24, 24)), batches()
    optimizer = torch.optim.SGD(list(model.parameters())[:: -1 if bad else 1], lr=0.1)
    model = nn.Sequential(model) if bad else model
    learn(optimizer, model(inputs[0]) * (0.5 if bad else 0.4), labels[0])  # finds: argument at step 0


@scenario()
def test_losses_that_overflow_pair_in_order(bad):
    model, (inputs, labels) = mlp(), batches()
    for x, y, weight in zip(inputs, labels, [1.0, 1e8], strict=False):
        loss = F.cross_entropy(model(x), y) * (1e31 if weight > 1 or not bad else 1e39)  # finds: argument at step 0
        (loss * weight).backward()
    adam(model).step()


@scenario("lr 0.01 against 0.02")
def test_learning_rate_of_a_single_number_under_another_implementation(bad):
    model, (inputs, labels), temperature = mlp(), batches(), torch.full((), 1.5, requires_grad=True)
    optimizer = torch.optim.RMSprop([*model.parameters(), temperature], lr=0.01, foreach=bad)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.02 if bad and step >= 2 else 0.01
        learn(optimizer, model(inputs[step]) / temperature, labels[step])  # finds: argument at step 2
