"""A small model under torch.compile, with a bug inside a fused kernel. docs/guides/frameworks.md has the commands."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, eps=eps)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normal = self.norm(x)
        hidden = F.gelu(self.up(normal))
        return x + self.down(hidden)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--bug", action="store_true", help="give the second block's norm another epsilon")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(Block(16, 1e-5), Block(16, 1e-2 if options.bug else 1e-5))
    for block in () if options.eager else model:
        block.compile(fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(4):
        x = torch.randn(8, 16, requires_grad=True)
        optimizer.zero_grad()
        F.mse_loss(model(x), x.detach().roll(1, 1)).backward()
        optimizer.step()
    print("final weights:", hash(tuple(torch.nn.utils.parameters_to_vector(model.parameters()).tolist())))


if __name__ == "__main__":
    main()
