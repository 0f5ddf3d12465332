"""What the jobs of this folder share: hand-written parallelism, and a way to say what `replicas` must report."""

import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import firstdiff

STEPS = 4


class Job(NamedTuple):
    """`train` takes `bad`. Its `finds:` comments hold for the bad run, and the good one has no drift."""

    train: object
    drifted: list
    rank: int
    says: str


def register(jobs):
    def job(drifted="", rank=0, says=""):
        def add(train):
            jobs[train.__name__] = Job(train, drifted.split(), rank, says)
            return train

        return add

    return job


def record_all(jobs, afterwards=lambda folder: None):
    dist.init_process_group("gloo")
    for name, job in jobs.items():
        for variant in ("good", "bad") if len(sys.argv) < 3 or name in sys.argv[2:] else ():
            with firstdiff.record(Path(sys.argv[1], name, variant)):
                job.train(variant == "bad")
    afterwards(Path(sys.argv[1]))
    dist.barrier()
    dist.destroy_process_group()


def batches(seed, rows=12):
    data = torch.Generator().manual_seed(100 + seed)
    for _ in range(STEPS):
        inputs = torch.randn(rows, 8, generator=data)
        yield inputs, inputs.roll(1, 1)


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 8))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def average(parameters, group=None):
    for parameter in parameters:
        dist.all_reduce(parameter.grad, group=group)
        parameter.grad.div_(dist.get_world_size(group))


def train(model, data_seed, before_step=lambda step: None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step, (inputs, targets) in enumerate(batches(data_seed)):
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        before_step(step)
        optimizer.step()


class SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, group):
        context.group = group
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient, group=context.group)
        return gradient, None


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context, tokens):
        received = torch.empty_like(tokens)
        dist.all_to_all_single(received, tokens.contiguous())
        return received

    @staticmethod
    def backward(context, gradient):
        return Exchange.forward(None, gradient)


class SplitBlock(nn.Module):
    """A norm and a bias that every rank of the group has, around two matrices that are split over it."""

    def __init__(self, group=None, sums_in_backward=True, between=lambda hidden: hidden):
        super().__init__()
        torch.manual_seed(dist.get_rank(group))
        self.norm = nn.LayerNorm(8)
        self.up = nn.Parameter(torch.randn(8, 12) / 3)
        self.up_bias = nn.Parameter(torch.zeros(12))
        self.down = nn.Parameter(torch.randn(12, 8) / 3)
        self.down_bias = nn.Parameter(torch.zeros(8))
        self.group, self.sums_in_backward, self.between = group, sums_in_backward, between

    def forward(self, inputs):
        hidden = self.norm(inputs)
        hidden = SumInBackward.apply(hidden, self.group) if self.sums_in_backward else hidden
        partial = F.dropout(torch.tanh(hidden @ self.up + self.up_bias), 0.1) @ self.down
        dist.all_reduce(partial.detach(), group=self.group)
        return self.between(partial) + self.down_bias


def pass_through_pipeline(first, last, inputs, loss_of):
    """One batch through two stages, on ranks 0 and 1."""
    hidden = torch.empty(*inputs.shape[:1], 8)
    if dist.get_rank() == 0:
        output = first(inputs)
        dist.send(output.detach(), 1)
        dist.recv(hidden, 1)
        output.backward(hidden)
    else:
        dist.recv(hidden, 0)
        loss_of(last(hidden.requires_grad_())).backward()
        dist.send(hidden.grad, 0)


@torch.library.custom_op("replica_tests::jitter", mutates_args=())
def jitter(tensor: torch.Tensor, rank: int) -> torch.Tensor:
    """Stands for a kernel that rounds otherwise on one rank."""
    return tensor * (1 + 1e-4 * (dist.get_rank() == rank))


jitter.register_autograd(lambda context, gradient: (gradient, None))
