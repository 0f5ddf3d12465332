"""PyTorch's own kinds of parallelism: torchrun --nproc-per-node 2 parallel.py fsdp2"""

import os
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist
from harness import CONFIG, MLP, STEPS, Block, Model, adam, batches, loss_of, main, plant, rank, train
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def ddp() -> Iterable[Tensor]:
    model = Model()
    return train(DistributedDataParallel(model), adam(model, model.blocks["1"].mlp.up), batches())


def _fsdp1(use_orig_params: bool) -> Iterable[Tensor]:
    model = Model()
    faulty = model.blocks["1"].mlp.up
    wrapped = FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        device_id=torch.device("cpu"),
        use_orig_params=use_orig_params,
    )
    return train(wrapped, adam(wrapped, faulty), batches())


def fsdp1() -> Iterable[Tensor]:
    return _fsdp1(use_orig_params=False)


def fsdp1_original_parameters() -> Iterable[Tensor]:
    return _fsdp1(use_orig_params=True)


def fsdp2() -> Iterable[Tensor]:
    model, mesh = Model(), init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.blocks.values(), model):
        fully_shard(part, mesh=mesh)
    return train(model, adam(model, model.blocks["1"].mlp.up), batches())


def tensor_parallel() -> Iterable[Tensor]:
    model, mesh = Model(), init_device_mesh("cpu", (dist.get_world_size(),))
    parallelize_module(model, mesh, {"blocks.*.mlp.up": ColwiseParallel(), "blocks.*.mlp.down": RowwiseParallel()})
    return train(model, adam(model, model.blocks["1"].mlp.up), batches(seed=0))


def pipeline() -> Iterable[Tensor]:
    """Two stages, with a block each."""
    model = Model()
    faulty = model.blocks["1"].mlp.up
    del model.blocks[str(1 - rank())]
    setattr(model, "embedding" if rank() else "head", nn.Identity())
    optimizer = adam(model, faulty)
    schedule = Schedule1F1B(PipelineStage(model, rank(), 2, torch.device("cpu")), n_microbatches=2, loss_fn=loss_of)
    for tokens in batches(seed=0):
        optimizer.zero_grad()
        if rank():
            schedule.step(target=tokens)
        else:
            schedule.step(tokens)
        optimizer.step()
    return model.parameters()


class Mixture(nn.Module):
    """Each rank holds one expert, and each token travels to the one that the router picks."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(CONFIG.width, dist.get_world_size())
        self.expert = MLP(CONFIG)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weight, choice = self.router(tokens).softmax(-1).max(-1)
        order = choice.argsort(stable=True)
        sent = choice.bincount(minlength=dist.get_world_size())
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        incoming, outgoing = received.tolist(), sent.tolist()
        arrived = all_to_all_single_autograd(tokens[order], incoming, outgoing, dist.group.WORLD)
        returned = all_to_all_single_autograd(self.expert(arrived), outgoing, incoming, dist.group.WORLD)
        return (returned[order.argsort()] * weight[:, None]).view_as(x)


def experts() -> Iterable[Tensor]:
    """The ranks seed alike, so their experts start equal and rightly drift apart."""
    model = Model()
    model.blocks["1"].mlp = mixture = Mixture()
    optimizer = adam(model, mixture.expert.up)
    for tokens in batches():
        optimizer.zero_grad()
        loss_of(model(tokens), tokens).backward()
        for name, weight in model.named_parameters():
            if ".expert." not in name:
                dist.all_reduce(weight.grad)
        optimizer.step()
    return model.parameters()


def restart() -> Iterable[Tensor]:
    """With `--max-restarts 1` it dies after step 0, and resumes from restart-RANK.pt in the current folder."""
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    data, checkpoint, first = list(batches()), Path(f"restart-{rank()}.pt"), 0
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        weights, moments, generator, first = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        torch.set_rng_state(generator)
        checkpoint.unlink()
    wrapped = DistributedDataParallel(model)
    plant(model.blocks["1"].mlp.up, lambda: step)
    for step in range(first, STEPS):
        train(wrapped, optimizer, [data[step]])
        if not first and os.environ["TORCHELASTIC_MAX_RESTARTS"] != "0":
            torch.save((model.state_dict(), optimizer.state_dict(), torch.get_rng_state(), step + 1), checkpoint)
            dist.barrier()
            raise RuntimeError("a planned failure, which torchrun answers with a restart")
    return model.parameters()


def join() -> None:
    """torchrun's store outlives a restart, and the first attempt's addresses in it would mislead the second."""
    store, own_rank, size = next(dist.rendezvous("env://"))
    attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=attempt, rank=own_rank, world_size=size)


JOBS = (ddp, fsdp1, fsdp1_original_parameters, fsdp2, tensor_parallel, pipeline, experts, restart)

if __name__ == "__main__":
    main(JOBS, __doc__, join)
