"""Runs each kind of parallelism on four ranks, plain and recorded, and saves what each rank computed."""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import firstdiff


def make_model(hidden):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, hidden), nn.Tanh(), nn.Linear(hidden, 7), nn.LayerNorm(7))
    torch.manual_seed(dist.get_rank() // 2)
    return model


def train(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(5, 6)).square().sum().backward()
        optimizer.step()
    parameters = dict(getattr(model, "module", model).named_parameters())
    return {
        **{("parameter", name): tensor for name, tensor in parameters.items()},
        **{("gradient", name): tensor.grad for name, tensor in parameters.items()},
    }


def ddp():
    return train(DistributedDataParallel(make_model(8).append(nn.BatchNorm1d(7))))


def ddp_with_views_and_a_hook():
    model = DistributedDataParallel(make_model(8), gradient_as_bucket_view=True, find_unused_parameters=True)
    model.register_comm_hook(None, fp16_compress_hook)
    return train(model)


def uneven_fsdp():
    model = make_model(9)
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=LINE)
    return train(model, foreach=True)


def fsdp_and_tensor_parallel():
    model = make_model(12)
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    parallelize_module(model, SQUARE["tp"], plan)
    outputs = []
    model[1].register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    return {**train(fully_shard(model, mesh=SQUARE["dp"])), ("module output", "1"): outputs[-1]}


def partial_output():
    model = nn.Identity()
    model(DTensor.from_local(torch.ones(8), LINE, [Partial()]))
    return {"whole": model(DTensor.from_local(torch.ones(8), LINE, [Replicate()]))}


def collectives():
    rank = dist.get_rank()
    summed, copied, gathered, received = torch.full((8,), rank + 1.0), torch.rand(8), torch.empty(32), torch.empty(8)
    work = dist.all_reduce(summed, async_op=True)
    torch.eye(2)
    work.wait()
    work.wait()
    dist.broadcast(copied, src=1)
    dist.all_gather_into_tensor(gathered, torch.full((8,), float(rank)))
    sending = dist.isend(torch.full((8,), float(rank)), (rank + 1) % 4, tag=5)
    dist.recv(received, (rank - 1) % 4, tag=5)
    sending.wait()
    exchanged, scattered, pieces = torch.empty(32), torch.empty(8), [torch.empty(8) for _ in range(4)]
    dist.all_to_all_single(exchanged, gathered)
    dist.reduce_scatter_tensor(scattered, exchanged)
    dist.gather(scattered, pieces if rank == 0 else None)
    dist.scatter(scattered, pieces if rank == 0 else None)
    dist.reduce(scattered.clone(), 2)
    dist.all_gather(pieces, scattered)
    dist.barrier()
    largest = functional.all_reduce(torch.cat(pieces), "max", SQUARE["tp"]) + 0
    return {"summed": summed, "copied": copied, "gathered": gathered, "received": received, "largest": largest}


def own_process_group():
    class Done(dist.Work):
        def wait(self, timeout=None):
            return True

    class Alone(dist.ProcessGroup):
        def allreduce(self, tensors, options=None):
            return Done()

    group, tensor = Alone(0, 1), torch.ones(8)
    dist.all_reduce(tensor, group=group)
    try:
        group.broadcast([tensor])
    except RuntimeError as error:
        assert "Recursion" not in repr(error)
        tensor += 1
    return {"tensor": tensor}


def fingerprints(tensors):
    wholes = {key: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for key, tensor in tensors.items()}
    return {key: firstdiff.fingerprint(tensor) for key, tensor in wholes.items()}


dist.init_process_group("gloo")
LINE = init_device_mesh("cpu", (4,))
SQUARE = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
JOBS = (ddp, ddp_with_views_and_a_hook, uneven_fsdp, fsdp_and_tensor_parallel, partial_output, collectives)
folder = Path(sys.argv[1])
results = {}
for level in (None, "full", "light"):
    for job in (*JOBS, own_process_group):
        torch.manual_seed(dist.get_rank())
        if level:
            with firstdiff.record(folder / level / job.__name__, level=level):
                tensors = job()
        else:
            tensors = job()
        results.setdefault(job.__name__, []).append(fingerprints(tensors))
(folder / f"rank-{dist.get_rank()}.pickle").write_bytes(pickle.dumps(results))
dist.barrier()
dist.destroy_process_group()
