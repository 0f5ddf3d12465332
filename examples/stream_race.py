"""A race between two streams of one GPU, as DeepSpeed's ZeRO once had it. docs/guides/gpu.md has the commands.

Gradients are copied into two buffers in turn, and each buffer is reduced on a stream of its own while the backward
pass goes on. That stream waits for the copies. Without --fixed, the copies do not wait for it.
"""

import argparse

import torch
from torch import nn

WIDTH = 256
NETWORK_CYCLES = 20_000_000


class Reducer:
    def __init__(self, is_fixed: bool) -> None:
        self.is_fixed = is_fixed
        self.buffers = [torch.zeros(WIDTH * WIDTH, device="cuda") for _ in range(2)]
        self.stream = torch.cuda.Stream()

    def reduce(self, parameter: torch.Tensor) -> None:
        self.buffers.reverse()
        bucket = self.buffers[0].view_as(parameter)
        bucket.copy_(parameter.grad)
        self.stream.wait_stream(torch.cuda.current_stream())
        if self.is_fixed:
            torch.cuda.current_stream().wait_stream(self.stream)
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(NETWORK_CYCLES)  # an all-reduce would take this time
            bucket.div_(2)
            parameter.grad.copy_(bucket)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="wait in both directions")
    reducer = Reducer(parser.parse_args().fixed)
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh())]
    model = nn.Sequential(*layers).cuda()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(reducer.reduce)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(3):
        batch = torch.randn(32, WIDTH, device="cuda")
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        torch.cuda.current_stream().wait_stream(reducer.stream)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
