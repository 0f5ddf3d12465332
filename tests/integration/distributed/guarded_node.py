"""One of two ranks whose job has no gloo group, as under NCCL: guarded_node.py RANK "HOST PORT INTERFACES"...

It meets the other once for each of those, and prints what the guard then finds.
"""

import os
import sys
import warnings

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg

import firstdiff


def drifts(rank, host, port):
    store = dist.TCPStore(host, port, 2, is_master=rank == 0)
    dist.init_process_group("fake", store=store, rank=rank, world_size=2)
    torch.manual_seed(0)
    model = torch.nn.Linear(6, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    firstdiff.ReplicaGuard(model, optimizer, replicas={"*": "all"})
    model(torch.ones(6)).sum().backward()
    model.bias.grad += rank
    try:
        optimizer.step()
    except firstdiff.ReplicaDriftError as error:
        return [drift.name for drift in error.drifts]
    finally:
        store.set(f"done/{rank}", "")
        if rank == 0:
            store.wait(["done/1"])
        dist.destroy_process_group()
    return []


if __name__ == "__main__":
    warnings.simplefilter("error", firstdiff.ReplicaDriftWarning)
    rank, *meetings = sys.argv[1:]
    for meeting in meetings:
        host, port, os.environ["NCCL_SOCKET_IFNAME"] = meeting.split(" ")
        print(*drifts(int(rank), host, int(port)))
