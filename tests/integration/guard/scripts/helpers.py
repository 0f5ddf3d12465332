"""What the cases share."""

import contextlib
import dataclasses
import functools
import hashlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import firstdiff

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@functools.cache
def mesh_of(*names):
    return init_device_mesh("cpu", (2, 2) if len(names) == 2 else (4,), mesh_dim_names=names)


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 12), nn.LayerNorm(12), nn.Tanh(), nn.Linear(12, 8))


def batch(step, seed=None, shape=(6, 8)):
    seed = dist.get_rank() if seed is None else seed
    return torch.randn(shape, generator=torch.Generator().manual_seed(1000 * seed + step))


def backward(model, x):
    (model(x) - x.roll(1, -1)).square().mean().backward()


def train(model, optimizer, steps, before_step=lambda step: None, seed=None):
    for step in range(steps):
        backward(model, batch(step, seed).to(next(model.parameters()).dtype))
        before_step(step)
        optimizer.step()
        optimizer.zero_grad()


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def flip_bit(tensor, on_rank):
    """One of the exponent's, so that no update rounds it away."""
    if dist.get_rank() == on_rank:
        local(tensor).view(-1).view(torch.uint8)[tensor.element_size() - 1] ^= 1


def hash_of(tensors):
    data = b"".join(local(tensor).flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(data).hexdigest()


def state_of(model, optimizer):
    moments = (value for state in optimizer.state.values() for value in state.values())
    return hash_of([*model.parameters(), *moments])


def average_gradients(parameters, group=None):
    for parameter in parameters:
        dist.all_reduce(parameter.grad, group=group)
        parameter.grad /= dist.get_world_size(group)


@contextlib.contextmanager
def caught():
    """Yields a dict, which describes the error if there is one."""
    outcome = {}
    try:
        yield outcome
    except firstdiff.Error as error:
        outcome["message"] = str(error)
        outcome["drifts"] = [dataclasses.asdict(drift) for drift in getattr(error, "drifts", ())]
