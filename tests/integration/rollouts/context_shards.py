"""context_shards.py FOLDER: each rank reads its part of every text, and gathers the keys and values of all."""

import sys

import torch
import torch.distributed as dist
from policy import VOCABULARY, Policy
from torch.nn import functional as F

import firstdiff

LENGTH = 16


def texts():
    return torch.randint(1, VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0))


def gathered(part):
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, part.contiguous())
    return torch.cat(parts, 1)


class Sharded(Policy):
    def forward(self, ids, positions, columns):
        x = self.words(ids) + self.places(positions)
        for block in self.blocks:
            x = block(x, torch.arange(LENGTH) <= columns[:, None], None)
        return self.head(x)


@torch.no_grad()
def read(restarts_positions):
    columns = torch.arange(LENGTH).chunk(dist.get_world_size())[dist.get_rank()]
    positions = columns - columns[0] * restarts_positions
    Sharded()(texts()[:, columns], positions[None], columns)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    attend = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = lambda q, k, v, allowed: attend(
        q, gathered(k[:, 0])[:, None], gathered(v[:, 0])[:, None], allowed
    )
    for name, restarts in (("right", False), ("restarted", True)):
        with firstdiff.record(f"{sys.argv[1]}/{name}"):
            read(restarts)
    dist.barrier()
    dist.destroy_process_group()
