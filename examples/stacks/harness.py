"""What the examples in this folder share: a tiny model, its data, one planted fault and a command line.

None of them imports firstdiff. `FAULT=forward` or `FAULT=backward` in the environment makes the last rank scale one
module's output, or its gradient, wrongly in step 2. docs/reference/tested.md has the commands.
"""

import argparse
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

STEPS = 4
FAULTY_STEP = 2

# A job trains, and returns the weights that this rank ends with.
Job = Callable[[], Iterable[Tensor]]


@dataclass(frozen=True)
class Config:
    vocabulary: int = 31
    width: int = 16
    hidden: int = 24
    layers: int = 2
    dropout: float = 0.1


CONFIG = Config()


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.up = nn.Linear(config.width, config.hidden)
        self.down = nn.Linear(config.hidden, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.width)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.dropout(self.mlp(self.norm(x)))


class Model(nn.Module):
    """Its blocks are in a dictionary, so that they keep their names when a pipeline stage drops the others."""

    def __init__(self, config: Config = CONFIG) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.blocks = nn.ModuleDict({str(layer): Block(config) for layer in range(config.layers)})
        self.head = nn.Linear(config.width, config.vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks.values():
            x = block(x)
        return self.head(x)


def loss_of(logits: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def sequences(count: int, seed: int = 0) -> Tensor:
    return torch.randint(CONFIG.vocabulary, (count, 8), generator=torch.Generator().manual_seed(seed))


def batches(count: int = STEPS, seed: int | None = None) -> Iterator[Tensor]:
    """Each rank has its own, unless a seed is given."""
    return iter(sequences(4 * count, rank() if seed is None else seed).split(4))


def step_counter(optimizer: torch.optim.Optimizer) -> Callable[[], int]:
    steps = []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    return lambda: len(steps)


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, gain: float) -> Tensor:
        context.gain = gain
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.gain, None


def plant(module: nn.Module, completed_steps: Callable[[], int]) -> None:
    """The step is the stack's own count, so that the report's can be held against it."""

    def gain(phase: str) -> float:
        is_last_rank = not dist.is_initialized() or rank() == dist.get_world_size() - 1
        return 1.5 if os.environ.get("FAULT") == phase and is_last_rank and completed_steps() == FAULTY_STEP else 1.0

    def scale(_module: nn.Module, _inputs: object, output: Any) -> Any:
        if isinstance(output, tuple):
            return scale(_module, _inputs, output[0]), *output[1:]
        return _ScaleGradient.apply(output * gain("forward"), gain("backward"))

    module.register_forward_hook(scale)


def adam(model: nn.Module, faulty: nn.Module) -> torch.optim.Optimizer:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    plant(faulty, step_counter(optimizer))
    return optimizer


def train(model: nn.Module, optimizer: torch.optim.Optimizer, data: Iterable[Tensor]) -> Iterable[Tensor]:
    for tokens in data:
        optimizer.zero_grad()
        loss_of(model(tokens), tokens).backward()
        optimizer.step()
    return model.parameters()


def checksum(weights: Iterable[Tensor]) -> str:
    """Of their bits, by other means than firstdiff's fingerprint."""
    total = hashlib.sha256()
    for weight in weights:
        local = weight.to_local() if hasattr(weight, "to_local") else weight
        total.update(local.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
    return total.hexdigest()[:16]


def leave_group() -> None:
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def main(jobs: Iterable[Job], description: str | None, join: Callable[[], object] | None = None) -> None:
    named = {job.__name__: job for job in jobs}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=named)
    parser.add_argument("--local_rank", help="added by DeepSpeed's launcher, and not used")
    job = named[parser.parse_args().job]
    if join:
        join()
    weights = checksum(job())
    print(f"rank {rank()} ends with weights {weights}\n", end="", flush=True)
    leave_group()
