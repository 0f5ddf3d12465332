"""One planted bug for each cause. docs/reference/causes.md has the commands and the reports."""

import argparse
import ctypes
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

BUGS = ("race", "uninitialized", "unseen_write", "random", "input", "argument", "code_path", "collective", "operator")


def build(bug: str | None) -> nn.Sequential:
    with torch.device("meta" if bug == "uninitialized" else "cpu"):
        model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.Dropout(0.1), nn.Linear(64, 4))
    if bug == "uninitialized":
        model.to_empty(device="cpu")
    torch.manual_seed(0)
    for layer in (model[0], model[3]):
        layer.reset_parameters()
    return model


def batch(step: int, rank: int, bug: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    seed = None if bug == "input" and step >= 2 else [step, rank]
    x = torch.from_numpy(np.random.default_rng(seed).standard_normal((8, 16), np.float32))
    drift = torch.linspace(0, 1 + step / 10, 200_003).sin().sum() / 1e5
    return x * drift, x[:, :4].argmax(1)


def reduce_gradients(model: nn.Module, bug: str | None) -> None:
    for weight in model.parameters():
        time.sleep(0.01 * dist.get_rank())
        work = dist.all_reduce(weight.grad, async_op=True)
        if bug != "race":
            work.wait()
        mean = weight.grad / dist.get_world_size()
        work.wait()
        weight.grad = mean


def train(name: str, bug: str | None) -> None:
    torch.set_num_threads(2 if bug == "operator" else 1)
    rank = dist.get_rank() if dist.is_initialized() else 0
    model = build(bug)
    runner = (
        nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-3 if bug else 25) if name == "collective" else model
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    for step in range(5):
        if step == 2 and bug == "random":
            torch.manual_seed(0)
        if step == 2 and bug == "argument":
            optimizer.param_groups[0]["lr"] = 0.025
        if step == 2 and bug == "unseen_write":
            ctypes.c_uint32.from_address(model[3].weight.data_ptr()).value ^= 1 << 22
        x, labels = batch(step, rank, bug)
        if step != 2 or bug != "code_path":
            optimizer.zero_grad()
        loss = F.cross_entropy(runner(x), labels)
        loss.backward()
        if name == "race":
            reduce_gradients(model, bug)
        optimizer.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=BUGS)
    parser.add_argument("--bad", action="store_true", help="plant the bug")
    options = parser.parse_args()
    if options.name in ("race", "collective"):
        dist.init_process_group("gloo")
    train(options.name, options.name if options.bad else None)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
