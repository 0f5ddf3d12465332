"""A job that knows nothing of firstdiff. It trains, starts over in a new process group, and has a fault there."""

import gc
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn


def train(store, rank, faulty_step):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in model.module]
    probe = nn.Linear(2, 1)
    probing = torch.optim.SGD(probe.parameters(), lr=0.1)
    gc.freeze()
    for step in range(4):
        model(torch.full((3, 4), step + rank + 1.0)).mean().backward()
        if step == faulty_step and rank == 1:
            model.module[1].weight.grad *= 2
            model.module[1].bias.grad *= 2
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for _ in range(3 * (rank == 0)):
            probe(torch.ones(2)).sum().backward()
            probing.step()
            probing.zero_grad()
    print(f"weight {model.module[1].weight.sum().item()}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main(rank, folder):
    warnings.simplefilter("ignore")
    train(f"{folder}/first", rank, None)
    train(f"{folder}/second", rank, 2)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, sys.argv[1:], nprocs=2, start_method="fork")
