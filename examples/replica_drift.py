"""Replicas that drift apart and ruin a checkpoint, on four ranks of one machine. See docs/guides/replicas.md.

    torchrun --nproc-per-node 4 examples/replica_drift.py [--mode unguarded|raise|repair|cure] [--noise random|operator]

`fully_shard` spreads every layer over "dp", and only the MLP is tensor parallel. So each "tp" rank holds its own copy
of the other layers, and nothing keeps those equal. A checkpoint stores one copy of each shard, from either rank.
"""

import argparse
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import firstdiff

FEATURES, WIDTH, CLASSES, BATCH, TERMS = 20, 32, 5, 16, 8


@torch.library.custom_op("example::unordered_sum", mutates_args=())
def unordered_sum(terms: Tensor) -> Tensor:
    """Adds along the last dimension in no fixed order, as a GPU kernel with atomic adds does."""
    order = sorted(range(terms.shape[-1]), key=lambda _: os.urandom(4))
    return sum(terms[..., index] for index in order)


unordered_sum.register_autograd(lambda _, gradient: gradient.unsqueeze(-1).expand(*gradient.shape, TERMS))


class Classifier(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.noise = noise
        self.encoder = nn.Linear(FEATURES, WIDTH * TERMS)
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        terms = functional.relu(self.encoder(x)).unflatten(-1, (WIDTH, TERMS))
        if self.training and self.noise == "operator":
            pooled = unordered_sum(terms)
        elif self.training:
            pooled = terms.sum(-1) + 1e-4 * torch.randn(BATCH, WIDTH)
        else:
            pooled = terms.sum(-1)
        return self.head(pooled + self.down(functional.gelu(self.up(self.norm(pooled)))))


def build(mesh, noise):
    torch.manual_seed(0)
    model = Classifier(noise)
    parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"])


def train(model, mesh, mode, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    if mode == "cure":
        firstdiff.keep_replicas_equal(model, optimizer)
        # It raises if they differ by one bit at any step.
        firstdiff.ReplicaGuard(model, optimizer)
    elif mode != "unguarded":
        firstdiff.ReplicaGuard(model, optimizer, on_drift=mode)
    data = torch.Generator().manual_seed(mesh["dp"].get_local_rank())
    torch.manual_seed(1 + dist.get_rank())
    drifted_steps = 0
    for _ in range(steps):
        x = torch.randn(BATCH, FEATURES, generator=data)
        loss = functional.cross_entropy(model(x), x[:, :CLASSES].argmax(-1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        drifted_steps += copies_differ(model, mesh)
    return loss.item(), drifted_steps


def copies_differ(model, mesh):
    """Compares the bits themselves, so that the verdict does not rest on firstdiff."""
    copied = [p for name, p in model.named_parameters() if not name.startswith(("up.", "down.weight"))]
    mine = torch.cat([p.detach().to_local().flatten() for p in copied]).view(torch.int32)
    copies = [torch.zeros_like(mine) for _ in range(mesh["tp"].size())]
    dist.all_gather(copies, mine, group=mesh["tp"].get_group())
    return not torch.equal(*copies)


def save_and_reload(model, mesh):
    with tempfile.TemporaryDirectory() as own_folder:
        folder = [own_folder]
        dist.broadcast_object_list(folder)
        dcp.save(model.state_dict(), checkpoint_id=folder[0])
        reloaded = build(mesh, model.noise)
        state = reloaded.state_dict()
        dcp.load(state, checkpoint_id=folder[0])
        reloaded.load_state_dict(state)
        dist.barrier()
    return reloaded


def largest(number):
    """Over all ranks."""
    numbers = torch.tensor(float(number))
    dist.all_reduce(numbers, dist.ReduceOp.MAX)
    return numbers.item()


def run(mode, noise, steps):
    """Returns the number of steps after which the replicas differed, and how far the reloaded model's outputs are."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = build(mesh, noise)
    loss, drifted_steps = train(model, mesh, mode, steps)
    reloaded = save_and_reload(model, mesh)
    x = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        gap = largest((model.eval()(x) - reloaded.eval()(x)).abs().max())
    drifted_steps = int(largest(drifted_steps))
    if dist.get_rank() == 0:
        print(f"last loss {loss:.4f}; the replicas differed after {drifted_steps} of {steps} steps")
        print("the reloaded model " + (f"differs from the live one, by up to {gap:.2g}" if gap else "matches"))
    return drifted_steps, gap


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mode", choices=("unguarded", "raise", "repair", "cure"), default="unguarded")
    parser.add_argument("--noise", choices=("random", "operator"), default="random")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if os.environ.get("WORLD_SIZE") != "4":
        sys.exit(f"this needs four ranks: torchrun --nproc-per-node 4 {sys.argv[0]}")
    dist.init_process_group("gloo")
    run(options.mode, options.noise, options.steps)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
