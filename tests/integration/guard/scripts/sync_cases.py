"""Real jobs under keep_replicas_equal. Each returns what test_sync.py asserts on."""

import contextlib
import runpy
from unittest import mock

import torch
import torch.distributed as dist
from helpers import backward, batch, case, caught, hash_of, local, mesh_of, mlp, train
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from firstdiff import ReplicaGuard, keep_replicas_equal
from support import ROOT

SHAPE = (3, 4, 8)


class Net(nn.Module):
    """The layers between its two MLPs work on a slice of the sequence, once it is parallel."""

    def __init__(self, noise=0.0, between=lambda layer, x: layer(x)):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.norm, self.marked_norm, self.head = (
            nn.Linear(8, 8),
            nn.LayerNorm(8),
            nn.LayerNorm(8),
            nn.Linear(8, 8),
        )
        self.first, self.second = (nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8)) for _ in range(2))
        self.noise, self.between = noise, between

    def forward(self, x):
        x = self.first(nn.functional.dropout(self.stem(x), self.noise))
        return self.head(self.second(self.marked_norm(self.between(self.norm, x).tanh())))


def parallel(model, fsdp=True):
    mesh = mesh_of("dp", "tp")
    plan = {
        "first.0": ColwiseParallel(),
        "first.2": RowwiseParallel(output_layouts=Shard(1)),
        "marked_norm": SequenceParallel(use_local_output=True),
        "second.0": ColwiseParallel(input_layouts=Shard(1)),
        "second.2": RowwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh["tp"], plan)
    if fsdp:
        for part in (model.head, model.second, model.first, model):
            fully_shard(part, mesh=mesh["dp"])
    torch.manual_seed(dist.get_rank())
    return model, torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)


def own_batch(step):
    return batch(step, dist.get_rank() // 2, SHAPE)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def error_against_one_process(model, steps, between=lambda layer, x: layer(x)):
    """Of the gradients that `steps` batches on each data-parallel rank have added up to."""
    reference = Net(between=between)
    for step in range(steps):
        for seed in range(2):
            backward(reference, batch(step, seed, SHAPE))
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    return max(float((whole(p.grad) - q.grad / 2).norm() / q.grad.norm()) for p, q in pairs)


def accumulated(pause, fsdp=True, between=lambda layer, x: layer(x), **options):
    model, optimizer = parallel(Net(between=between), fsdp)
    sync = keep_replicas_equal(model, optimizer, **options)
    errors = []
    for _ in range(2):
        for step in range(4):
            with pause(model, sync) if step in (0, 2) else contextlib.nullcontext():
                backward(model, own_batch(step))
        errors.append(error_against_one_process(model, 4, between))
        optimizer.zero_grad(set_to_none=False)
    return {"error": max(errors), "reductions": sync.reductions}


def never(model, sync):
    return contextlib.nullcontext()


@contextlib.contextmanager
def fsdp_pause(model, sync):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


@case
def synced_gradients(_):
    return [accumulated(never), accumulated(fsdp_pause), accumulated(lambda _, sync: sync.no_sync(), bucket_bytes=1)]


@case
def synced_without_fsdp(_):
    def twice(layer, x):
        return checkpoint(layer, checkpoint(layer, x, use_reentrant=True).tanh(), use_reentrant=True)

    return accumulated(never, fsdp=False, between=twice, partial="norm.*", bucket_bytes=1)


@case
def synced_dropout(_):
    model, optimizer = parallel(Net(noise=0.5))
    keep_replicas_equal(model, optimizer, bucket_bytes=100)
    ReplicaGuard(model, optimizer)
    order = []

    def launch(*args, real=dist.all_reduce, **options):
        order.append("reduce" if options.get("async_op") else "other")
        return real(*args, **options)

    model.stem.register_forward_hook(lambda _, __, y: y.register_hook(lambda _: order.append("stem")) and None)
    for step in range(4):
        order.clear()
        with mock.patch.object(dist, "all_reduce", launch):
            backward(model, own_batch(step))
        gradients = hash_of(p.grad for p in (*model.stem.parameters(), *model.norm.parameters()))
        optimizer.step()
        optimizer.zero_grad()
    return {"order": [event for event in order if event != "other"], "gradients": gradients}


def refusal(model, optimizer, x, **options):
    keep_replicas_equal(model, optimizer, **options)
    with caught() as outcome:
        backward(model, x)
    return outcome


@case
def refused(_):
    hidden = parallel(Net(between=lambda layer, x: checkpoint(layer, x, use_reentrant=True)), fsdp=False)
    unequal = parallel(Net())
    if dist.get_rank() == 3:
        local(unequal[0].head.weight).mul_(2)
    plain = mlp()
    pairs = mlp(dist.get_rank() % 2)
    return {
        "hidden": refusal(*hidden, own_batch(0)),
        "unequal": refusal(*unequal, own_batch(0)),
        "plain": refusal(plain, torch.optim.SGD(plain.parameters()), batch(0)),
        "pairs": refusal(pairs, torch.optim.SGD(pairs.parameters()), batch(0)),
    }


@case
def marked_by_hand(_):
    model = mlp(dist.get_rank() % 2)
    for parameter in model[1].parameters():
        parameter.sequence_parallel = True
    optimizer, group = torch.optim.SGD(model.parameters()), mesh_of("dp", "tp")["tp"]
    backward(model, batch(0))
    expected = model[1].weight.grad.clone()
    dist.all_reduce(expected, group=group.get_group())
    optimizer.zero_grad()
    sync = keep_replicas_equal(model, optimizer, group=group)
    backward(model, batch(0))
    is_summed = torch.equal(model[1].weight.grad, expected)
    dist.all_reduce(model[1].bias.grad, group=group.get_group())
    with caught() as outcome:
        optimizer.step()
    return {**outcome, "is_summed": is_summed, "reductions": sync.reductions}


@case
def thawed_under_ddp(_):
    model = mlp()
    model[0].requires_grad_(False)
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.Adam(model.parameters())
    sync = keep_replicas_equal(wrapped, optimizer)
    ReplicaGuard(wrapped, optimizer)
    train(wrapped, optimizer, 2)
    before = sync.reductions
    model[0].requires_grad_(True)
    train(wrapped, optimizer, 3)
    return [before, sync.reductions]


@case
def synced_beside_ddp(_):
    mesh, model, reference = mesh_of("dp", "tp"), mlp(), mlp()
    wrapped = DistributedDataParallel(model, process_group=mesh["dp"].get_group())
    optimizer = torch.optim.SGD(model.parameters())
    keep_replicas_equal(wrapped, optimizer, partial="*", group=mesh["tp"])
    for step in range(4):
        with wrapped.no_sync() if step % 2 == 0 else contextlib.nullcontext():
            backward(wrapped, batch(step))
        for seed in range(4):
            backward(reference, batch(step, seed))
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    return max(float((p.grad - q.grad / 2).norm() / q.grad.norm()) for p, q in pairs)


@case
def synced_pipeline(_):
    """Two stages from one seed, with the same names."""
    mesh = mesh_of("pp", "tensor")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 12), nn.Linear(12, 8))
    parallelize_module(model, mesh["tensor"], {"1": ColwiseParallel(), "2": RowwiseParallel()})
    model[0].register_forward_hook(lambda _, __, y: y + 1e-3 * torch.randn_like(y))
    # The stage sends its output as it is, so the all-reduce that makes it must be waited for.
    model.register_forward_hook(lambda _, __, y: y.tanh())
    torch.manual_seed(dist.get_rank())
    is_last, optimizer = mesh["pp"].get_local_rank(), torch.optim.SGD(model.parameters(), foreach=False)
    stage = PipelineStage(model, is_last, 2, torch.device("cpu"), group=mesh["pp"].get_group())
    schedule = Schedule1F1B(stage, 2, loss_fn=nn.functional.mse_loss)
    sync = keep_replicas_equal(model, optimizer)
    ReplicaGuard(model, optimizer)
    for step in range(3):
        schedule.step(target=batch(step, 1)) if is_last else schedule.step(batch(step, 0))
        optimizer.step()
        optimizer.zero_grad()
    return sync.reductions


@case
def example(_):
    run = runpy.run_path(str(ROOT / "examples" / "replica_drift.py"))["run"]
    plays = (
        ("unguarded", "random", 5),
        ("unguarded", "operator", 20),
        ("cure", "random", 50),
        ("repair", "operator", 50),
    )
    return [run(*play) for play in plays]
