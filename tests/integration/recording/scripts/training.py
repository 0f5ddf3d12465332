"""A small job that prints its weights and does not import firstdiff. Its arguments name what else it does."""

import os
import random
import resource
import shutil
import signal
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

WORDS = sys.argv[1:]


class Samples(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + np.random.default_rng().random() if "unseeded" in WORDS else 0
        return nn.Softsign()(torch.full((6,), index + float(noise)))


def meet_trouble():
    if "raise" in WORDS:
        raise ValueError("planted")
    if "kill" in WORDS:
        os.kill(os.getpid(), signal.SIGKILL)
    if "vanish" in WORDS:
        shutil.rmtree(os.environ["FIRSTDIFF_RUN"])
    if "fill" in WORDS:
        written = max(
            e.stat().st_size for e in os.scandir(os.environ["FIRSTDIFF_RUN"]) if e.name.startswith("process-")
        )
        resource.setrlimit(resource.RLIMIT_FSIZE, (written + 100, written + 100))


def train(rank=None, store=None):
    if rank is not None:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    elif "RANK" in os.environ:
        dist.init_process_group("gloo")
    if "unseeded" not in WORDS:
        torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Linear(6, 1))
    model = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for method in [word.removesuffix("-workers") for word in WORDS if word.endswith("-workers")] or [None]:
        loader = DataLoader(Samples(), 2, shuffle=True, num_workers=bool(method), multiprocessing_context=method)
        for step, batch in enumerate(loader):
            model(batch).sum().backward()
            optimizer.step()
            if step == 1:
                meet_trouble()
    os.write(1, f"{nn.utils.parameters_to_vector(model.parameters()).tolist()}\n".encode())
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def train_with_threads(rank, store):
    torch.ones(1 << 22).sum()
    train(rank, store)


if __name__ == "__main__":
    if WORDS[:1] in (["fork"], ["spawn"]):
        # Filled on one thread, so this process has started no team of threads that a fork would lose.
        torch.set_num_threads(2)
        torch.rand(1 << 23)
        torch.multiprocessing.start_processes(train_with_threads, (WORDS[1],), 2, start_method=WORDS[0])
    else:
        train()
