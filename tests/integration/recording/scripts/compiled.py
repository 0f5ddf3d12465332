"""Trains under torch.compile in four ways, and saves the graphs and weights. It repeats into each run given."""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn
from torch._dynamo.utils import counters

import firstdiff


class Breaks(nn.Module):
    def forward(self, x):
        x = x.sin()
        torch._dynamo.graph_break()
        torch.manual_seed(1)
        return nn.Softmax(-1)(x) * 2


def train(way):
    graphs = []

    def backend(graph, inputs):
        graphs.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    counters.clear()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2) if way == "whole" else Breaks())
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)

    def step(x):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    if way == "whole":
        model = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    elif way == "step":
        step = torch.compile(step, backend=backend)
    else:
        model[2].compile(backend=backend)
    if way == "optimizer":
        optimizer.step = torch.compile(optimizer.step, backend=backend)
    for _ in range(3):
        step(torch.randn(3, 4))
    weights = [firstdiff.fingerprint(weight) for weight in model.parameters()]
    torch.compiler.reset()
    return graphs, sum(counters["graph_break"].values()), weights


def train_all():
    return {way: train(way) for way in ("whole", "part", "step", "optimizer")}


results = [train_all()]
for run in sys.argv[2:]:
    with firstdiff.record(run, level="light" if run.endswith("light") else "full"):
        results.append(train_all())
Path(sys.argv[1]).write_bytes(pickle.dumps(results))
