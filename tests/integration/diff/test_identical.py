"""Changes that leave training state alone must not make runs differ."""

import copy
import io

import torch
from scenario import STEPS, adam, batches, learn, mlp, scenario
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


@scenario()
def test_logging_and_evaluation(bad):
    model, (inputs, labels) = mlp(nn.Dropout(0.1)), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        logits = model(inputs[step])
        if bad:
            logits.softmax(-1).max().item()
            with torch.no_grad():
                model.eval()(inputs[0] * 2).argmax(-1).tolist()
            model.train()
        learn(optimizer, logits, labels[step])


@scenario()
def test_reentrant_checkpointing(bad):
    model, (inputs, labels) = mlp(nn.Dropout(0.1)), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        hidden = model[0](inputs[step])
        logits = checkpoint(model[1:], hidden, use_reentrant=True) if bad else model[1:](hidden)
        learn(optimizer, logits, labels[step])


@scenario()
def test_independent_branches_in_another_order(bad):
    model, (inputs, labels) = nn.ModuleList([mlp(), mlp(seed=1)]), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        outputs = {index: model[index](inputs[step]) for index in ((1, 0) if bad else (0, 1))}
        learn(optimizer, outputs[0] + outputs[1], labels[step])


@scenario()
def test_scratch_memory_and_overwritten_values(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        staging = torch.full((32, 8), 7.0) if bad else torch.empty(32, 8)
        staging[:12] = inputs[step]
        learn(optimizer, model(staging[:12]), labels[step])


@scenario()
def test_two_losses_against_their_sum(bad):
    model, (inputs, labels) = nn.ModuleList([mlp(), mlp(seed=1)]), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        losses = [F.cross_entropy(head(inputs[step]), labels[step]) for head in model]
        for loss in [losses[0] + losses[1]] if bad else losses:
            loss.backward()
        optimizer.step()


@scenario()
def test_renamed_modules(bad):
    model, (inputs, labels) = mlp(), batches()
    model = nn.Sequential(nn.Sequential(model)) if bad else model
    optimizer = adam(model)
    for step in range(STEPS):
        learn(optimizer, model(inputs[step]), labels[step])


@scenario()
def test_a_copy_of_the_model_that_is_only_saved(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    best = None
    for step in range(STEPS):
        learn(optimizer, model(inputs[step]), labels[step])
        if bad:
            best = copy.deepcopy(model)
            torch.save(best.state_dict(), io.BytesIO())


@scenario("only the steps that both have")
def test_a_longer_run(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS if bad else 3):
        learn(optimizer, model(inputs[step]), labels[step])
