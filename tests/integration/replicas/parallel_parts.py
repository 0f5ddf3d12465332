"""What the jobs of this folder share: hand-written parallelism, and a way to say what `replicas` must report."""

import gc
import json
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import firstdiff
from firstdiff._guard import listeners
from firstdiff._guard.automatic import AutomaticGuard
from firstdiff._guard.settings import Settings

STEPS = 4


class Job(NamedTuple):
    """`train` takes `bad`. Its `finds:` comments hold for the bad run, and the good one has no drift."""

    train: object
    drifted: list
    rank: int
    says: str
    # False where the guard makes no check that could show the drift, or would wait for a rank that stays away.
    is_guarded: bool


def register(jobs):
    def job(drifted="", rank=0, says="", is_guarded=True):
        def add(train):
            jobs[train.__name__] = Job(train, drifted.split(), rank, says, is_guarded)
            return train

        return add

    return job


class ObservedGuard(AutomaticGuard):
    """That of `firstdiff guard`, which keeps who it takes for replicas, and which of them it has seen to differ."""

    def __init__(self, folder):
        super().__init__(Settings(1, "warn", (), (), timeout=60), folder)
        self.groups, self.drifted = set(), set()

    def _respond(self, result, *_, **__):
        agreements = self._checker._plan.agreements
        members = [set(agreement.members) for agreement in agreements]
        widest = [own for own in members if not any(own < other for other in members)]
        self.groups = {
            (name.partition(" of ")[0], *sorted(rank for rank, _ in own)) for own in widest for _, name in own
        }
        self.drifted.update(drift.name.partition(" of ")[0] for drift in result.drifts if drift.state is None)


def guard_all(jobs, folder):
    """Runs the jobs again, unrecorded, and leaves what the guard found beside each recording."""
    guard = ObservedGuard(folder)
    gc.freeze()
    for name, variant in chosen_runs(jobs):
        if jobs[name].is_guarded:
            guard.groups, guard.drifted = set(), set()
            jobs[name].train(variant == "bad")
            dist.barrier()
            if dist.get_rank() == 0:
                found = {"groups": sorted(guard.groups), "drifted": sorted(guard.drifted)}
                Path(folder, name, f"{variant}.json").write_text(json.dumps(found))
            listeners._leave_group()
            gc.collect()


def chosen_runs(jobs):
    return [(name, variant) for name in sys.argv[2:] or jobs for variant in ("good", "bad")]


def record_all(jobs, afterwards=lambda folder: None):
    dist.init_process_group("gloo")
    for name, variant in chosen_runs(jobs):
        with firstdiff.record(Path(sys.argv[1], name, variant)):
            jobs[name].train(variant == "bad")
    afterwards(Path(sys.argv[1]))
    guard_all(jobs, sys.argv[1])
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
