"""The real jobs that bench/analysis.py compares. `JOB SIZE GOOD BAD` records one without its fault and with it."""

import sys

import torch
from llama import Llama, Shape
from torch import Tensor, nn
from torch.nn import functional

import firstdiff

SHAPE = Shape(width=8, hidden=16, heads=2, layers=5, vocabulary=16, batch=1, tokens=8)


def by_hand(updates: int, scale: float) -> None:
    """No optimizer ends a step."""
    model = Llama(SHAPE)
    for _ in range(updates):
        tokens = torch.randint(SHAPE.vocabulary, (SHAPE.tokens + 1,))
        torch.autograd.backward(functional.cross_entropy(model(tokens[None, :-1])[0] * scale, tokens[1:]))
        with torch.no_grad():
            for parameter in model.parameters():
                assert parameter.grad is not None
                parameter.sub_(0.01 * parameter.grad)
                parameter.grad = None


@torch.no_grad()
def generation(count: int, scale: float) -> None:
    model, tokens = Llama(SHAPE), torch.zeros(count + SHAPE.tokens, dtype=torch.long)
    for place in range(count):
        logits = model(tokens[None, place : place + SHAPE.tokens])[0, -1]
        tokens[place + SHAPE.tokens] = torch.multinomial((logits * scale).softmax(-1), 1).item()


class Deep(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + 0.01 * layer(x).tanh()
        return x


def parameters(count: int, scale: float) -> None:
    """All of them lie in one or two buckets, and are in the lists of each of the optimizer's ops."""
    model = nn.parallel.DistributedDataParallel(Deep(count // 2))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(3):
        model(torch.randn(4, 8) * scale).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    job = {each.__name__: each for each in (by_hand, generation, parameters)}[sys.argv[1]]
    torch.distributed.init_process_group("gloo", store=torch._C._distributed_c10d.HashStore(), rank=0, world_size=1)
    for run, factor in zip(sys.argv[3:], (1.25, 1.5), strict=True):
        with firstdiff.record(run):
            torch.manual_seed(0)
            job(int(sys.argv[2]), factor)
