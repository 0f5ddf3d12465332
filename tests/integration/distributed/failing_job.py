"""Two ranks under DDP, of which rank 1 meets the trouble named in step 2: failing_job.py [TROUBLE]"""

import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

STEPS, FAULTY_STEP = 4, 2


@torch.library.custom_op("job::fatal", mutates_args=())
def fatal(x: torch.Tensor, is_crash: bool) -> torch.Tensor:
    ctypes.string_at(0) if is_crash else os.kill(os.getpid(), signal.SIGKILL)
    return x


def meet(trouble, x):
    if trouble in ("kill", "crash"):
        fatal(x, trouble == "crash")
    x = torch.cos(x) if trouble == "hang" else x
    if trouble == "hang":
        time.sleep(3600)
    return x * (1.5 if trouble == "scale" else 1.0)


def main(trouble=None):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        x = torch.randn(4, 6) + dist.get_rank()
        x = meet(trouble if (step, dist.get_rank()) == (FAULTY_STEP, 1) else None, x)
        dist.all_reduce(x.sum())
        model(x).sum().backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
