"""Jobs for test_levels.py. Under torchrun, records each of them on two ranks: level_jobs.py FOLDER"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from scenario import adam, batches, learn, mlp
from torch import nn

import firstdiff

STEPS, FAULTY_STEP, KEPT = 12, 5, 3
LEVELS = {"full": {}, "light": {"level": "light"}, "last": {"last": KEPT}}


class Stage(nn.Module):
    """Passes its input on, and can spoil it or its gradient."""

    fault = None

    def forward(self, x):
        x = x * (1.5 if self.fault == "forward" else 1.0)
        if self.fault == "backward":
            x.register_hook(lambda gradient: gradient * 1.5)
        return x


def train(fault=None, *, at=FAULTY_STEP, steps=STEPS, wrap=lambda model: model, rank=0, evaluates=False):
    model = mlp(Stage())
    runner, optimizer = wrap(model), adam(model)
    for step, (x, labels) in enumerate(zip(*batches(STEPS), strict=True)):
        if step == steps:
            break
        now = fault if step == at else None
        model[2].fault = None
        if evaluates:
            with torch.no_grad():
                model(x + 1)
        model[2].fault = now
        if now == "rate":
            optimizer.param_groups[0]["lr"] *= 2
        if now == "weight":
            model[3].weight.data[0, 0] += 1
        x = x + rank + (now == "data")
        learn(optimizer, runner(x * torch.nan if now == "nan" else x), labels)


def main(folder):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for level in ("light", "last"):
        for fault in (None, "forward", "backward", "weight"):
            with firstdiff.record(folder / f"{level}-{fault}", **LEVELS[level]):
                train(fault if rank == 1 else None, wrap=nn.parallel.DistributedDataParallel, rank=rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
