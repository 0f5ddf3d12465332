"""A small DDP job, whose last rank can be given a fault, or fail once: node_job.py [scale | restart]"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS, FAULTY_STEP = 3, 1


def main(trouble=None):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(6, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        now = trouble if (step, dist.get_rank()) == (FAULTY_STEP, dist.get_world_size() - 1) else None
        if now == "restart" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            sys.exit(f"{Path(__file__).name} fails once")
        x = (torch.randn(4, 6) + dist.get_rank()) * (1.5 if now == "scale" else 1.0)
        model(x).square().sum().backward()
        optimizer.step()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
