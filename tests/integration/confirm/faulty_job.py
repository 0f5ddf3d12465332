"""Independent models, each with one difference between `good` and `bad`."""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import firstdiff

BAD = sys.argv[1] == "bad"
calls = itertools.count()

torch.library.define(
    "faulty::scatter_", "(Tensor(a!)[] parts, Tensor?[] maybe, float fill, *, str mode, ScalarType dtype) -> ()"
)
torch.library.define("faulty::double", "(Tensor x) -> Tensor")


@torch.library.impl("faulty::scatter_", "cpu")
def scatter_(parts, maybe, fill, *, mode, dtype):
    """A replay that gets one argument wrong fails here."""
    assert [part.stride() for part in parts] == [(1, 4), (2,)]
    assert maybe[0] is None
    assert maybe[1].tolist() == [7, 7, 7]
    assert (fill, mode, dtype) == (float("-inf"), 'a "b"', torch.bfloat16)
    parts[1].add_(int.from_bytes(os.urandom(3), "little") / 2**24)


@torch.library.impl("faulty::double", "cpu")
def double(x):
    result = x * 2
    if next(calls) == 1 and BAD and dist.get_rank() == 1:
        result.view(torch.int32)[2, 1] ^= 1 << 20
    return result


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        whole = torch.cat([gradient, gradient]).flatten()
        parts = [gradient.clone().t(), whole[1::2]]
        torch.ops.faulty.scatter_(
            parts, [None, torch.tensor(7).expand(3)], float("-inf"), mode='a "b"', dtype=torch.bfloat16
        )
        return parts[1].reshape(4, 4).clone()


def descend(model, loss):
    loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad


def alone():
    summed, noisy, clipped = nn.Linear(8, 1), nn.Linear(4, 4), nn.Linear(4, 4)
    torch.set_num_threads(2 if BAD else 1)
    # Several, since the two orders of adding can round alike.
    totals = torch.stack([(torch.rand(200_003) - 0.5).sum() for _ in range(8)])
    torch.set_num_threads(1)
    descend(summed, summed(totals).sum())
    descend(noisy, Noisy.apply(noisy(torch.ones(4, 4))).sum())
    descend(clipped, clipped(torch.ones(4)).sum())
    if BAD:
        clipped.weight.detach()[:, 2].mul_(2)
    firstdiff.step()


def together():
    dist.init_process_group("gloo")
    local, shared = nn.Linear(4, 4), nn.Linear(4, 4)
    for step in range(3):
        descend(local, local(torch.ops.faulty.double(torch.rand(4, 4))).sum())
        scale = torch.full((4,), dist.get_rank() + 1.0)
        dist.all_reduce(scale, dist.ReduceOp.MAX if BAD and step == 2 else dist.ReduceOp.SUM)
        descend(shared, shared(scale).sum())
        firstdiff.step()
    # Only a rerun sleeps: if its ranks were not killed, they would be found.
    time.sleep(600 if "FIRSTDIFF_CONFIRM" in os.environ else 0)
    dist.destroy_process_group()


torch.manual_seed(0)
together() if "RANK" in os.environ else alone()
