"""The search goes on after the first origin, and does not take its consequences for others."""

import ctypes
import io

import torch
from scenario import STEPS, adam, batches, learn, mlp, scenario
from torch import nn
from torch.nn import functional as F

LONG = 24


@scenario("lr 0.01 against 0.1")
def test_a_learning_rate_after_rounding_on_the_same_line(bad):
    model, (inputs, labels) = mlp(), batches(LONG)
    optimizer = adam(model, fused=bad)
    for step in range(LONG):
        optimizer.param_groups[0]["lr"] = 0.1 if bad and step >= 20 else 0.01
        learn(optimizer, model(inputs[step]), labels[step])  # finds: code_path at step 0, argument at step 20


@scenario("rests on the size")
def test_an_extra_op_after_rounding(bad):
    model, (inputs, labels) = mlp(), batches(LONG)
    optimizer = adam(model, fused=bad)
    for step in range(LONG):
        logits = model(inputs[step])
        logits = logits.tanh() if bad and step >= 20 else logits  # finds: code_path at step 20
        learn(optimizer, logits, labels[step])  # finds: code_path at step 0


@scenario()
def test_a_flipped_bit_and_a_draw_after_an_argument(bad):
    model, (inputs, labels) = mlp(nn.Dropout(0.1)), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        x = inputs[step] * (1.5 if bad else 1.25)  # finds: argument at step 0
        if bad and step == 2:
            ctypes.c_uint32.from_address(model[0].bias.data_ptr()).value ^= 1 << 20
        if bad and step == 4:
            torch.rand(1)
        logits = model(x)  # finds: unseen_write at step 2, random at step 4
        learn(optimizer, logits, labels[step])


@scenario()
def test_a_clip_factor_that_comes_through_item_is_a_consequence(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        x = inputs[step] * (1.5 if bad else 1.25)  # finds: argument at step 0
        F.cross_entropy(model(x), labels[step]).backward()
        norm = torch.stack([weight.grad.norm() for weight in model.parameters()]).norm().item()
        for weight in model.parameters():
            weight.grad.mul_(0.1 / norm)
        optimizer.step()


@scenario()
def test_a_branch_on_a_tensor_is_a_consequence(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        logits = model(inputs[step])
        limit = torch.ones(()) * (0.0 if bad and step == 2 else 100.0)  # finds: argument at step 2
        if logits.abs().max() > limit:
            logits = logits / 2
        learn(optimizer, logits, labels[step])


@scenario()
def test_routing_that_follows_from_an_earlier_difference(bad):
    model = nn.ModuleList([mlp(), mlp(seed=1), mlp(seed=2)])
    inputs, labels = batches(rows=64)
    optimizer = adam(model)
    for step in range(STEPS):
        x = inputs[step] + (0.5 if bad else 0.0)  # finds: argument at step 0
        gates = model[2](x)[:, :2].softmax(-1)
        logits = torch.empty(64, 4)
        for expert in range(2):
            rows = (gates.argmax(-1) == expert).nonzero().flatten()
            logits[rows] = model[expert](x[rows]) * gates[rows, expert : expert + 1]
        learn(optimizer, logits, labels[step])


@scenario()
def test_a_reloaded_checkpoint_only_carries_an_earlier_difference(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        if step == 2 or (bad and step == 3):
            file = io.BytesIO()
            torch.save((model.state_dict(), optimizer.state_dict()), file)
            file.seek(0)
            for part, state in zip((model, optimizer), torch.load(file), strict=True):
                part.load_state_dict(state)
        logits = model(inputs[step]) * (2 if bad else 3)  # finds: argument at step 0
        learn(optimizer, logits, labels[step])


@scenario("rounding")
def test_rounding_that_grows_through_a_transformer_stays_one_finding(bad):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 32, dropout=0.1, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 3, enable_nested_tensor=False), nn.Linear(8, 4))
    inputs, labels = batches(60)
    optimizer = adam(model, fused=bad)
    for step in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[step].view(2, 6, 8)).flatten(0, 1), labels[step]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()  # finds: code_path at step 0


@scenario("zero_grad")
def test_stale_gradients_after_rounding(bad):
    model, (inputs, labels) = mlp(), batches(LONG)
    optimizer = adam(model, fused=bad)
    for step in range(LONG):
        if not (bad and step == 20):
            optimizer.zero_grad()
        F.cross_entropy(model(inputs[step]), labels[step]).backward()  # finds: code_path at step 20
        optimizer.step()  # finds: code_path at step 0


@scenario("start = 0 against 1")
def test_a_shifted_slice_after_rounding(bad):
    model, (inputs, labels) = mlp(), batches(LONG)
    optimizer = adam(model, fused=bad)
    for step in range(LONG):
        start = int(bad and step >= 20)
        hidden = model[0](inputs[step])[:, start : start + 12]  # finds: argument at step 20
        learn(optimizer, model[2](hidden.repeat(1, 2)), labels[step])  # finds: code_path at step 0


@scenario()
def test_going_back_to_an_old_checkpoint_only_carries_the_rounding(bad):
    model, (inputs, labels) = mlp(), batches(LONG)
    optimizer, file = adam(model, fused=bad), io.BytesIO()
    for step in range(LONG):
        if step == 10:
            torch.save(model.state_dict(), file)
        if step == 20:
            model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        learn(optimizer, model(inputs[step]), labels[step])  # finds: code_path at step 0


@scenario("aten::gelu")
def test_an_evaluation_is_not_taken_for_the_other_runs_training_pass(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)

    def forward(x):
        hidden = model[0](x)
        return model[2](hidden + (F.silu(hidden) if bad else F.gelu(hidden)))  # finds: code_path at step 0

    for step in range(STEPS):
        x = torch.from_numpy(inputs[step].numpy().copy())
        if bad:
            logits = forward(x)
        else:
            # With other callers, only their order pairs the calls.
            with torch.no_grad():
                forward(torch.tensor([[0.5] * 8] * 3))
            logits = (lambda: forward(x))()
        learn(optimizer, logits, labels[step])


@scenario()
def test_a_scaler_that_has_the_gradients_in_another_order_is_no_origin(bad):
    model, (inputs, labels), scaler = mlp(), batches(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(list(model.parameters())[:: -1 if bad else 1])
    scaler.scale(F.cross_entropy(model(inputs[0]), labels[0])).backward()
    model[2].bias.grad.mul_(0.5 if bad else 0.25)  # finds: argument at step 0
    scaler.step(optimizer)
