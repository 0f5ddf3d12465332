"""Jobs for four ranks, as two_ranks.py has them for two."""

import torch
import torch.distributed as dist
from parallel_parts import SplitBlock, average, jitter, mlp, record_all, register, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

JOBS = {}
job = register(JOBS)


def square_mesh(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


@job("2.weight", rank=2, says="3 replicas agree with each other, and not with rank 2 on host")
def a_bit_flips_on_one_rank(bad):
    def flip(step):
        if bad and step == 2 and dist.get_rank() == 2:
            memory[3, 5] ^= 1 << 20

    model = DDP(mlp())
    memory = model.module[2].weight.detach().numpy().view("int32")
    train(model, dist.get_rank(), flip)  # finds: unseen_write at step 2


@job("0.weight 0.bias 2.weight 2.bias", says="placement along mesh dimension replicate is Replicate")
def hybrid_sharding_seeded_by_rank(bad):
    model = mlp(seed=dist.get_rank() * bad)  # finds: random at step 0
    train(fully_shard(model, mesh=square_mesh("replicate", "shard")), dist.get_rank())


@job("0.0.weight 0.0.bias 0.2.weight 0.2.bias 1.weight 1.bias", says=r"ranks 0 and 2 \(mesh dimension outer\)")
def sharded_over_half_of_the_mesh(bad):
    mesh = square_mesh("outer", "inner")
    model = nn.Sequential(mlp(), nn.LayerNorm(8))
    train(fully_shard(model, mesh=mesh if not bad else mesh["inner"]), dist.get_rank())  # finds: missing_sync at step 0


class Jitter(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.rank = rank

    def forward(self, inputs):
        return jitter(inputs, self.rank)


@job("0.weight 0.bias 2.weight", rank=2, says="its own mesh leaves out mesh dimension tp")
def noise_crosses_the_reduce_scatter(bad):
    """Only rank 3 is noisy, and FSDP's bucket holds shards, which rightly differ, beside the replicas."""
    mesh = square_mesh("dp", "tp")
    torch.manual_seed(0)
    layers = nn.Linear(8, 8), Jitter(3 if bad else -1), nn.Linear(8, 8), nn.Linear(8, 16), nn.Linear(16, 8)
    model = parallelize_module(nn.Sequential(*layers), mesh["tp"], {"3": ColwiseParallel(), "4": RowwiseParallel()})
    train(fully_shard(model, mesh=mesh["dp"]), mesh["dp"].get_local_rank())  # finds: operator at step 0


@job("norm.weight norm.bias down_bias", says=r"ranks 0 and 2 \(process group")
def both_kinds_by_hand(bad):
    mesh = square_mesh("dp", "tp")
    model = SplitBlock(mesh.get_group("tp"))
    reduced = [model.up, model.up_bias, model.down] if bad else list(model.parameters())
    seed = mesh["dp"].get_local_rank()
    train(model, seed, lambda step: average(reduced, mesh.get_group("dp")))  # finds: missing_sync at step 0


def copied_along(dimension, bad):
    """No DTensor runs along the dimension, and the copies start apart, so only its name can tell."""
    # PyTorch caches equal submeshes together with their roots, so this one has a name of its own.
    inner = f"beside_{dimension}"
    mesh = square_mesh(dimension, inner)
    model = mlp(seed=mesh[dimension].get_local_rank() * bad)
    train(parallelize_module(model, mesh[inner], {"0": ColwiseParallel(), "2": RowwiseParallel()}), 0)


@job("0.weight 0.bias 2.weight 2.bias", says="leaves out mesh dimension cp")
def context_parallel_by_name(bad):
    copied_along("cp", bad)  # finds: random at step 0


@job("0.weight 0.bias 2.weight 2.bias", says="leaves out mesh dimension dp_shard")
def data_parallel_by_name(bad):
    copied_along("dp_shard", bad)  # finds: random at step 0


if __name__ == "__main__":
    record_all(JOBS)
