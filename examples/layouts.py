"""A model that is split by hand for tensor parallelism, to be compared with one process.

firstdiff record -o one -- python examples/layouts.py
firstdiff record -o two -- torchrun --nproc-per-node 2 examples/layouts.py --bug
firstdiff diff one two
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
WIDTH, HIDDEN = 16, 64


def summed(tensor: torch.Tensor) -> torch.Tensor:
    total = tensor.detach().clone()
    if RANKS > 1:
        dist.all_reduce(total)
    return total


class SumForward(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, term: torch.Tensor) -> torch.Tensor:
        return summed(term)

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


class Block(nn.Module):
    """Each rank has some rows of `up`, and the same columns of `down`."""

    def __init__(self, reduces: bool) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False)
        self.up.weight = nn.Parameter(self.up.weight.detach().chunk(RANKS, 0)[RANK].clone())
        self.down.weight = nn.Parameter(self.down.weight.detach().chunk(RANKS, 1)[RANK].clone())
        self.reduces = reduces

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shared = x.view_as(x)
        shared.register_hook(summed)  # type: ignore[no-untyped-call]
        term: torch.Tensor = self.down(self.up(shared).tanh())
        return x + (SumForward.apply(term) if self.reduces else term)  # type: ignore[no-untyped-call]


def train(bug: bool) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, WIDTH), Block(True), Block(not bug), nn.Linear(WIDTH, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for inputs in torch.randn(6, 32, 4):
        optimizer.zero_grad()
        (model(inputs) - inputs.prod(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bug", action="store_true", help="leave out the second block's all-reduce")
    bug = parser.parse_args().bug
    if RANKS > 1:
        dist.init_process_group("gloo")
    train(bug)
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
