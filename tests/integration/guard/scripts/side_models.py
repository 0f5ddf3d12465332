"""Jobs that know nothing of firstdiff, and have models beside the one that all ranks train."""

import copy
import gc
import sys

import torch
import torch.distributed as dist
from torch import nn


def fit(model, steps, after_backward=lambda step: None, teacher=lambda inputs: 0):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        inputs = torch.full((3, 4), step + dist.get_rank() + 1.0)
        optimizer.zero_grad()
        (model(inputs) - teacher(inputs)).square().mean().backward()
        after_backward(step)
        optimizer.step()
    return optimizer


def harm(tensor, step):
    if (step, dist.get_rank()) == (2, 1):
        tensor.data[0] += 1


def probe_on_rank_0():
    return fit(nn.Linear(4, 4), 3) if dist.get_rank() == 0 else None


def probe_beside_ddp():
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    return probe_on_rank_0(), fit(model, 4, lambda step: harm(model.module.weight, step))


def probe_before_reducing_by_hand():
    def reduce(step):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        harm(model.bias, step)

    model = nn.Linear(4, 4)
    return probe_on_rank_0(), fit(model, 4, reduce)


def teacher_and_an_average_on_rank_0():
    def update(step):
        if dist.get_rank() == 0:
            average.weight.data.lerp_(model.module.weight.data, 0.5)
        harm(teacher.weight, step)

    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    average, teacher = (copy.deepcopy(model.module).requires_grad_(False) for _ in range(2))
    fit(model, 4, update, teacher)


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    gc.freeze()
    for job in (probe_beside_ddp, probe_before_reducing_by_hand, teacher_and_an_average_on_rank_0):
        torch.manual_seed(0)
        job()
        gc.collect()
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, sys.argv[1:], nprocs=2, start_method="fork")
