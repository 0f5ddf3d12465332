"""A GPU's fused ops, with kernels for the CPU put in their place."""

import pytest
import torch
from torch import nn

import firstdiff
from firstdiff._record import bindings
from support import jobs

aten = torch.ops.aten


@pytest.fixture
def implement():
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield lambda name, kernel: library.impl(name, kernel, "CPU")


def implement_attention(implement, forward=lambda q: q * 0.5, backward=lambda gradient: gradient * 0.5):
    def run_forward(q, *_, **__):
        # The real kernel pads its logsumexp in this way.
        logsumexp = nn.functional.pad(q.sum(-1), (0, 3), value=torch.inf)
        return forward(q), logsumexp, torch.tensor(0), torch.tensor(0)

    def run_backward(gradient, *_, **__):
        return backward(gradient), gradient.clone(), gradient.clone(), None

    implement("_scaled_dot_product_efficient_attention", run_forward)
    implement("_scaled_dot_product_efficient_attention_backward", run_backward)


def attend(x):
    return aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0]


def train(layer=attend, steps=1, gain=1.0, on_step=lambda step: None):
    torch.manual_seed(0)
    model = nn.Linear(32, 32)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(steps):
        on_step(step)
        layer(model(torch.randn(1, 2, 16, 32)) * gain).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_pinned_attention_runs_its_backward_kernel_in_the_strict_mode(implement):
    modes = []

    def backward(gradient):
        modes.append(torch.is_deterministic_algorithms_warn_only_enabled())
        return gradient.clone()

    implement_attention(implement, backward=backward)
    assert bindings.load().pin_attention()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        train()
        modes.append(torch.is_deterministic_algorithms_warn_only_enabled())
    finally:
        torch._C._set_deterministic_algorithms(False)
    train()
    assert modes == [False, True, False] and not torch.are_deterministic_algorithms_enabled()


def test_the_padding_of_a_logsumexp_is_not_the_first_infinity(recorded, implement):
    implement_attention(implement, backward=lambda gradient: gradient * torch.nan)
    done = jobs.run_firstdiff("show", recorded(train), "--nan")
    assert (
        "aten::_scaled_dot_product_efficient_attention_backward " in done.stdout.partition("cause[")[2].split("\n\n")[0]
    )
    assert "aten::_scaled_dot_product_efficient_attention " not in done.stdout


def test_a_fault_in_fused_attention_is_a_second_origin(recorded, implement):
    now = {"step": 0, "is_bad": False}
    implement_attention(implement, forward=lambda q: q * (0.7 if now["is_bad"] and now["step"] == 12 else 0.5))
    good = recorded(train, steps=13, on_step=lambda step: now.update(step=step))
    bad = recorded(train, steps=13, gain=1 + 2e-7, on_step=lambda step: now.update(step=step, is_bad=True))
    found = [(each["cause"], each["step"], each["a"]["op"]) for each in firstdiff.diff(good, bad).raw["findings"]]
    assert found == [("argument", 0, "aten::mul"), ("operator", 12, "aten::_scaled_dot_product_efficient_attention")]
