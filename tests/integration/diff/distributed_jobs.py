"""Scenarios for two ranks. Run under torchrun, it records each one, good and bad, into the folder that it is given."""

import ctypes
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from scenario import STEPS, adam, batches, learn, mlp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import firstdiff

JOBS = []


def job(function):
    JOBS.append(function)
    return function


def own_batches():
    return (tensor.chunk(2, 1)[dist.get_rank()] for tensor in batches())


def strikes(bad, step):
    return bad and step == 2 and dist.get_rank() == 1


def train(model, bad):
    optimizer, (inputs, labels) = adam(model), own_batches()
    for step in range(STEPS):
        learn(optimizer, model(inputs[step] * (2 if strikes(bad, step) else 1)), labels[step])


@job
def ddp_with_other_buckets(bad):
    train(DistributedDataParallel(mlp(), bucket_cap_mb=1e-4 if bad else 25, gradient_as_bucket_view=bad), False)


@job
def ddp(bad):
    train(DistributedDataParallel(mlp(nn.BatchNorm1d(24))), bad)  # finds: argument at step 2


@job
def ddp_with_a_hook_in_python(bad):
    model = DistributedDataParallel(mlp())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, bad)  # finds: argument at step 2


@job
def fsdp2(bad):
    model, mesh = mlp(), init_device_mesh("cpu", (2,))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    train(model, bad)  # finds: argument at step 2


@job
def fsdp2_wrapped_otherwise(bad):
    model, mesh = mlp(nn.Linear(24, 24)), init_device_mesh("cpu", (2,))
    for part in (model,) if bad else (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    train(model, bad)  # finds: argument at step 2


@job
def tensor_parallel(bad):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    train(parallelize_module(mlp(), init_device_mesh("cpu", (2,)), plan), bad)  # finds: argument at step 2


@job
def fsdp2_with_a_flipped_bit(bad):
    model, (inputs, labels) = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,))), own_batches()
    optimizer = adam(model)
    for step in range(STEPS):
        if strikes(bad, step):
            ctypes.c_uint32.from_address(model[0].weight.to_local().data_ptr()).value ^= 1 << 21
        logits = model(inputs[step])  # finds: unseen_write at step 2
        learn(optimizer, logits, labels[step])


def exchange(how, bad):
    """What rank 1 gives reaches training state only through the collective."""
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        received = how(inputs[step] * (2 if strikes(bad, step) else 1))
        learn(optimizer, model(inputs[step] if dist.get_rank() else received), labels[step])


def sent(x):
    dist.send(x, 0) if dist.get_rank() else dist.recv(x, 1)
    return x


def broadcast(x):
    dist.broadcast(x, 1)
    return x


def reduced(x):
    dist.reduce(x, 0)
    return x


def gathered(x):
    parts = [torch.empty_like(x) for _ in range(2)]
    dist.all_gather(parts, x)
    return parts[1]


def scattered(x):
    part = torch.empty_like(x)
    dist.scatter(part, [x, x + 1] if dist.get_rank() else None, 1)
    return part


def swapped(x):
    result = torch.empty_like(x)
    dist.all_to_all_single(result, x)
    return result


def reduced_functionally(x):
    return functional.all_reduce(x, "sum", dist.group.WORLD) + 0


def through(how):
    def collective(bad):
        exchange(how, bad)  # finds: argument at step 2

    collective.__name__ = how.__name__
    return collective


JOBS += map(through, (sent, broadcast, reduced, gathered, scattered, swapped, reduced_functionally))


def reduce_by_hand(reduce):
    model, (inputs, labels) = mlp(), own_batches()
    optimizer = adam(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[step]), labels[step]).backward()
        for weight in model.parameters():
            reduce(weight.grad, step)
        optimizer.step()


@job
def another_reduction(bad):
    how = dist.ReduceOp.MAX if bad else dist.ReduceOp.SUM
    reduce_by_hand(lambda gradient, step: dist.all_reduce(gradient, how))  # finds: argument at step 0


@job
def skipped_reduction(bad):
    def reduce(gradient, step):
        if not bad or step < 3:
            dist.all_reduce(gradient)  # finds: code_path at step 3

    reduce_by_hand(reduce)


@job
def padding_that_is_cut_off_after_a_collective(bad):
    def reduce(gradient, step):
        padding = torch.empty(1)
        ctypes.c_float.from_address(padding.data_ptr()).value = bad
        scaled = gradient.flatten() * (2 if strikes(bad, step) else 1)  # finds: argument at step 2
        padded = torch.cat([scaled, padding])
        parts = torch.empty(2 * len(padded))
        dist.all_gather_into_tensor(parts, padded)
        gradient.copy_(parts.view(2, -1)[:, :-1].sum(0).view_as(gradient))

    reduce_by_hand(reduce)


@job
def race(bad):
    def reduce(gradient, step):
        # Rank 1 joins only after rank 0 has made its access, so that the race is lost every time.
        if dist.get_rank():
            dist.recv(torch.empty(1), 0)
        work = dist.all_reduce(gradient, async_op=True)
        early = gradient * 0.5 if bad else None  # finds: race at step 0
        if not dist.get_rank():
            dist.send(torch.ones(1), 1)
        work.wait()
        gradient.copy_(early if bad else gradient * 0.5)

    reduce_by_hand(reduce)


@job
def harmless_race(bad):
    def reduce(gradient, step):
        work = dist.all_reduce(gradient, async_op=True)
        if bad:
            gradient.norm()
        work.wait()

    reduce_by_hand(reduce)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for each in JOBS:
        for variant in ("good", "bad"):
            with firstdiff.record(Path(sys.argv[1], each.__name__, variant)):
                each(variant == "bad")
    dist.barrier()
    dist.destroy_process_group()
