"""A small transformer's training, with the places where the injector may change a scalar, skip an op or step in."""

import hashlib
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from .injector import Injector

STEPS = 3
VOCABULARY, WIDTH, HEADS, LAYERS, BATCH, LENGTH = 32, 16, 2, 2, 3, 6


class Block(nn.Module):
    def __init__(self, name: str, tap: Injector) -> None:
        super().__init__()
        self.name, self.tap = name, tap
        self.gains = nn.Parameter(torch.ones(2, WIDTH))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor, future: torch.Tensor) -> torch.Tensor:
        tap, name = self.tap, self.name
        h = F.layer_norm(x, (WIDTH,), self.gains[0], eps=tap.scalar(name, 1e-3))
        tap.between_ops(name, h)
        q, k, v = self.qkv(h).view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-1, -2)
        scores = scores * tap.scalar(name, 0.35)
        scores = scores.tanh() if tap.keeps(name) else scores
        scores = scores.masked_fill(future, -torch.inf) if tap.keeps(name) else scores
        weights = F.dropout(scores.softmax(-1), tap.scalar(name, 0.1), self.training)
        h = self.out((weights @ v).transpose(1, 2).flatten(2))
        tap.between_ops(name, h)
        h = h * tap.scalar(name, 0.5)
        x = x + h if tap.keeps(name) else h
        h = F.layer_norm(x, (WIDTH,), self.gains[1], eps=tap.scalar(name, 1e-3))
        h = self.up(h)
        tap.between_ops(name, h)
        h = F.gelu(h) if tap.keeps(name) else h
        h = F.dropout(h, 0.1, self.training) if tap.keeps(name) else h
        h = self.down(h)
        tap.between_ops(name, h)
        output: torch.Tensor = x + h if tap.keeps(name) else h
        return output


class Transformer(nn.Module):
    def __init__(self, tap: Injector, recomputes: bool) -> None:
        super().__init__()
        self.tap, self.recomputes = tap, recomputes
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.blocks = nn.ModuleList(Block(f"blocks.{index}", tap) for index in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) * self.tap.scalar("", 2.0)
        x = x + self.positions
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        for block in self.blocks:
            x = checkpoint(block, x, future, use_reentrant=False) if self.recomputes else block(x, future)
        logits: torch.Tensor = self.head(x)
        return logits


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[no-any-return]


def _log(model: nn.Module, logits: torch.Tensor) -> list[float]:
    with torch.no_grad():
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
        return [entropy.item(), *(_local(weight.grad).norm().item() for weight in model.parameters())]


def _step(optimizer: torch.optim.Optimizer, rate: float) -> None:
    optimizer.param_groups[0]["lr"] = rate
    optimizer.step()


def train(tap: Injector, setup: str, seed: int, is_noisy: bool, mesh: Any) -> str:
    """Returns a hash of all training state at every step, which says whether a fault reached any."""
    torch.manual_seed(seed)
    model = Transformer(tap, recomputes=is_noisy)
    if setup == "fsdp2":
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
    runner = DistributedDataParallel(model, bucket_cap_mb=0.004) if setup == "ddp" else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=seed % 2 == 1)
    torch.manual_seed(1000 * seed + (mesh.get_rank() if mesh else 0))
    text = torch.randint(VOCABULARY, (STEPS, BATCH, LENGTH + 1))
    state = hashlib.sha256()
    for tap.step in range(STEPS):
        with tap:
            optimizer.zero_grad()
            logits = runner(text[tap.step, :, :-1])
            scaled = logits / tap.scalar("", 1.25)
            loss = F.cross_entropy(scaled.flatten(0, 1), text[tap.step, :, 1:].flatten())
            loss.backward()  # type: ignore[no-untyped-call]
            if is_noisy:
                _log(model, logits)
            _step(optimizer, tap.scalar("", 1e-2))
        moments = [moment for entry in optimizer.state.values() for moment in entry.values()]
        for tensor in (loss, *model.parameters(), *(weight.grad for weight in model.parameters()), *moments):
            state.update(_local(tensor).detach().numpy().tobytes())
    return state.hexdigest()
