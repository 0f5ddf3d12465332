"""Each boundary's error against what rounding explains, in a real browser."""

import torch
from torch import nn

from .test_page import chart, tip_after


def train(parts, gain):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)), torch.randn(8, 16)
    model[1].register_forward_hook(lambda _, __, out: out * gain)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for part in inputs.chunk(parts):
        (model(part).square().mean() / parts).backward()
    optimizer.step()


def test_the_chart_opens_at_the_boundary_that_fails(recorded, visit, write):
    page = visit(write("--html", "diff", recorded(train, 1, 1.0), recorded(train, 2, 1.5), "--boundaries"))
    boundaries = chart(page, "Error at each boundary of step 0")
    before = tip_after(boundaries, "ArrowLeft")
    failed = tip_after(boundaries, "ArrowRight")
    assert (before["Judged"], failed["Judged"]) == ("rounding", "a jump")
    assert float(failed["Error"]) > 0.1 > float(failed["Rounding explains"])
