"""An optimizer that holds master copies: its tensors have the names of the model's own parameters."""

import random

import pytest
import torch
from scenario import STEPS, batches, mlp, scenario
from torch import nn
from torch.nn import functional as F

import firstdiff
from support import jobs


class Masters:
    """What a hand-written mixed-precision optimizer does."""

    def __init__(self, parameters, is_flat=False, **options):
        self.parts = [list(parameters)] if is_flat else [[parameter] for parameter in parameters]
        self.masters = [self._join(part, part) for part in self.parts]
        self.optimizer = torch.optim.AdamW(self.masters, **{"lr": 1e-2, **options})

    @staticmethod
    def _join(tensors, part):
        joined = torch.cat([tensor.detach().float().flatten() for tensor in tensors])
        return joined.view(part[0].shape) if len(part) == 1 else joined

    @torch.no_grad()
    def step(self):
        for master, part in zip(self.masters, self.parts, strict=True):
            master.grad = self._join([parameter.grad for parameter in part], part)
        self.optimizer.step()
        for master, part in zip(self.masters, self.parts, strict=True):
            for parameter, values in zip(part, master.flatten().split([p.numel() for p in part]), strict=True):
                parameter.copy_(values.view_as(parameter))
                parameter.grad = None


def model_with_norms():
    return mlp(nn.LayerNorm(24), nn.Linear(24, 24), nn.LayerNorm(24)).bfloat16()


def train(model, *optimizers):
    for x, labels in zip(*batches(), strict=True):
        F.cross_entropy(model(x.bfloat16()).float(), labels).backward()
        for optimizer in optimizers:
            optimizer.step()


def marks(run, step, role):
    ops = jobs.report("show", run, "--all", "--step", step)["ops"]
    return {op["op"]: int(op["inputs"][0]["digest"], 16) for op in ops if op["role"] == role}


@pytest.mark.parametrize("is_flat", [False, True])
def test_masters_have_their_parameters_names(tmp_path, is_flat):
    with firstdiff.record(tmp_path):
        model = model_with_norms()
        model[0].weight.tensor_model_parallel = True
        train(model, Masters(model.parameters(), is_flat))
    names = dict(model.named_parameters()).keys()
    for step in (0, STEPS - 1):
        assert marks(tmp_path, step, "gradient").keys() == marks(tmp_path, step, "parameter").keys() == names
        kinds = ("master", "step", "exp_avg", "exp_avg_sq")
        assert marks(tmp_path, step, "optimizer state").keys() == {f"{name}.{kind}" for name in names for kind in kinds}


@pytest.mark.parametrize("seed", range(4))
def test_masters_in_any_order_end_under_the_right_names(tmp_path, seed):
    """The norms start equal, so only their later values tell them apart."""
    with firstdiff.record(tmp_path):
        model = model_with_norms()
        named = list(model.named_parameters())
        random.Random(seed).shuffle(named)
        optimizer = Masters(parameter for _, parameter in named)
        train(model, optimizer)
    state = marks(tmp_path, STEPS - 1, "optimizer state")
    for (name, _), master in zip(named, optimizer.masters, strict=True):
        assert state[f"{name}.master"] == firstdiff.fingerprint(master).digest, name


def test_optimizers_that_each_copy_their_gradients_make_one_step(tmp_path):
    with firstdiff.record(tmp_path):
        model = model_with_norms()
        train(model, Masters(model[:2].parameters()), Masters(model[2:].parameters()))
    assert firstdiff.diff(tmp_path, tmp_path).compared.steps == STEPS
    for step in (0, STEPS - 1):
        assert marks(tmp_path, step, "gradient").keys() == dict(model.named_parameters()).keys()


def test_a_tensor_that_equals_a_parameter_by_chance_is_no_master(tmp_path):
    with firstdiff.record(tmp_path):
        model, shift = mlp(nn.LayerNorm(24)), torch.zeros(24, requires_grad=True)
        optimizer = torch.optim.SGD([shift], lr=0.1)
        model[2:](torch.arange(24.0) + shift).square().sum().backward()
        optimizer.step()
    assert list(marks(tmp_path, 0, "gradient")) == ["param_groups[0][0]"]


def test_clones_that_are_never_copied_back_are_the_parameters(tmp_path):
    with firstdiff.record(tmp_path, level="light"):
        model = mlp()
        clones = {name: parameter.detach().clone().requires_grad_() for name, parameter in model.named_parameters()}
        optimizer = torch.optim.SGD(clones.values(), lr=0.1)
        for x in batches()[0]:
            torch.func.functional_call(model, clones, x).square().mean().backward()
            optimizer.step()
    trained = {firstdiff.fingerprint(clone).digest for clone in clones.values()}
    assert trained <= set(marks(tmp_path, STEPS - 1, "parameter").values())


@scenario(says="weight_decay")
def test_a_setting_too_small_to_move_the_model_shows_in_the_masters(bad):
    model = model_with_norms()
    optimizer = Masters(model.parameters(), weight_decay=0.011 if bad else 0.01)
    for x, labels in zip(*batches(1), strict=True):
        F.cross_entropy(model(x.bfloat16()).float(), labels).backward()
        optimizer.step()  # finds: argument at step 0
