"""A small job whose two variants differ in known ways."""

import torch
from torch import nn

STEPS = 6
RATE_STEP = 2
SCALE_STEP = 4


def train(faults=(), name="mlp"):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    model = nn.Sequential()
    model.add_module(name, block)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    losses = []
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.05001 if "rate" in faults and step == RATE_STEP else 0.05
        scale = 3.0 if "scale" in faults and step == SCALE_STEP else 1.0
        access_token = "not-for-the-ticket-12345"  # noqa: F841
        inputs = torch.randn(4, 8) * scale  # </script><img src=x onerror=alert(1)>
        loss = model(inputs).square().mean()
        if "nan" in faults and step == SCALE_STEP:
            loss = loss * float("nan")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
