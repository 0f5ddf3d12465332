"""Small training jobs for bench/spikes.py: healthy ones of many kinds, and faults that make a spike in some of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from llama import Llama, Shape
from torch import Tensor, nn
from torch.nn import functional

Batch = tuple[Tensor, Tensor]
# Each fault, and where the report must say that its spike starts.
FAULTS = {
    "scaled batch": "batch",
    "one outlier": "batch",
    "wrong labels": "loss",
    "large activation": "activation",
    "large gradient": "gradient",
    "high rate": "update",
    "overwritten weight": "update",
}


def _mlp(outputs: int = 4, inputs: int = 16) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def _convolutions() -> nn.Module:
    layers = nn.Conv1d(1, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1)
    return nn.Sequential(nn.Unflatten(1, (1, 16)), *layers, nn.Linear(64, 4))


def _llama() -> nn.Module:
    return Llama(Shape(width=16, hidden=32, heads=2, layers=1, vocabulary=32, batch=8, tokens=16))


def _classes(rows: int = 32) -> Batch:
    x = torch.randn(rows, 16)
    return x, x[:, :4].argmax(1)


def _memorised(step: int) -> Batch:
    rows = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))[torch.randint(64, (8,))]
    return rows, rows[:, :4].argmax(1)


def _regression(noise: Tensor) -> Batch:
    x = torch.randn(len(noise), 16)
    return x, x[:, :4] + noise


def _text(step: int) -> Batch:
    """Each token is the last plus 1 or 2, and the length varies."""
    tokens = (torch.randint(1, 3, (8, 17)).cumsum(1) + torch.randint(32, (8, 1))) % 32
    return tokens[:, :-1], tokens[:, 1:].masked_fill(torch.arange(16) >= torch.randint(3, 17, ()), -100)


def _denoising(step: int) -> Batch:
    """A whole batch has one level of noise, so the loss varies widely."""
    clean = torch.randn(32, 16)
    return clean + torch.randn(32, 16) * (torch.randn(()) - 1).exp().clamp(max=3), clean[:, :4]


def _token_loss(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction=reduction)


def _policy_gradient(logits: Tensor, best: Tensor) -> Tensor:
    actions = torch.multinomial(logits.softmax(-1), 1)
    rewards = (actions[:, 0] == best).float()
    return -((rewards - rewards.mean()) * logits.log_softmax(-1).gather(1, actions)[:, 0]).mean()


def _likelihood(output: Tensor, target: Tensor) -> Tensor:
    return functional.gaussian_nll_loss(output[:, :4], target, functional.softplus(output[:, 4:]) + 0.02)


def _warm_cosine(step: int) -> float:
    return min((step + 1) / 100, 0.55 + 0.45 * math.cos(math.pi * step / 1000))


@dataclass(frozen=True)
class Job:
    model: Callable[[], nn.Module] = _mlp
    batch: Callable[[int], Batch] = lambda step: _classes()
    loss: Callable[[Tensor, Tensor], Tensor] = functional.cross_entropy
    optimizer: Callable[[Any], torch.optim.Optimizer] = lambda weights: torch.optim.AdamW(weights, lr=3e-3)
    schedule: Callable[[int], float] = lambda step: 1.0
    microbatches: Callable[[int], int] = lambda step: 1
    clips: bool = False
    scales: bool = False
    frozen_until: int = 0
    level: Literal["full", "light"] = "full"
    faults: list[str] = field(default_factory=list)


def _sgd(weights: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(weights, lr=0.02, momentum=0.9)


_LANGUAGE = Job(_llama, _text, _token_loss, schedule=_warm_cosine, clips=True)
JOBS = {
    "classifier": Job(faults=list(FAULTS)),
    "classifier, light": Job(level="light", faults=["scaled batch", "large activation", "large gradient", "high rate"]),
    "convolutions": Job(_convolutions, optimizer=_sgd, faults=["wrong labels", "large gradient", "high rate"]),
    "language model": replace(_LANGUAGE, faults=list(FAULTS)[2:]),
    "summed tokens": replace(_LANGUAGE, loss=lambda logits, targets: _token_loss(logits, targets, "sum")),
    "regression": Job(
        batch=lambda step: _regression(0.1 * torch.randn(32, 4)),
        loss=functional.mse_loss,
        optimizer=_sgd,
        clips=True,
        faults=["scaled batch", "one outlier", "large activation", "large gradient", "overwritten weight"],
    ),
    "heavy tails": Job(
        batch=lambda step: _regression(0.3 * torch.distributions.StudentT(4.0).sample((8, 4))), loss=functional.mse_loss
    ),
    "one example": Job(batch=lambda step: _classes(1)),
    "four examples": Job(batch=lambda step: _classes(4), optimizer=_sgd),
    "memorising": Job(batch=_memorised),
    "hinge": Job(batch=_memorised, loss=functional.multi_margin_loss),
    "denoising": Job(batch=_denoising, loss=functional.mse_loss),
    "policy gradient": Job(batch=lambda step: _classes(8), loss=_policy_gradient, faults=["large gradient"]),
    "negative loss": Job(
        lambda: _mlp(8), lambda step: _regression(0.1 * torch.randn(32, 4)), _likelihood, faults=["scaled batch"]
    ),
    "two tasks": Job(
        batch=lambda step: _regression((1.0 if step % 10 == 9 else 0.1) * torch.randn(32, 4)), loss=functional.mse_loss
    ),
    "uneven accumulation": Job(microbatches=lambda step: 1 if step % 70 == 69 else 3, faults=["scaled batch"]),
    "loss scaling": Job(batch=lambda step: _classes(512), scales=True, faults=["scaled batch", "high rate"]),
    "loss scaling, light": Job(batch=lambda step: _classes(512), scales=True, level="light"),
    "unfreezing": Job(frozen_until=300),
    "warm restarts": Job(optimizer=_sgd, schedule=lambda step: 0.5 + 0.5 * math.cos(math.pi * (step % 250) / 250)),
}


def _spoil(batch: Batch, fault: str | None) -> Batch:
    x, y = batch
    if fault == "scaled batch":
        x = x * -30
    elif fault == "one outlier":
        x[0, 5] = 2000.0
    elif fault == "wrong labels":
        y = y.roll(1, 0)
    return x, y


def train(job: Job, steps: int, fault: str | None = None, fault_step: int = -1) -> None:
    model = job.model()
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    optimizer = job.optimizer(model.parameters())
    rate = optimizer.param_groups[0]["lr"]
    scaler = torch.amp.GradScaler("cpu", growth_interval=150, enabled=job.scales)
    now: str | None = None

    def disturb(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        if now == "large gradient":
            output.register_hook(lambda gradient: gradient * 300)  # type: ignore[no-untyped-call]
        return output * 50 if now == "large activation" else output

    layers[-1].register_forward_hook(disturb)
    for step in range(steps):
        now = fault if step == fault_step else None
        layers[0].requires_grad_(step >= job.frozen_until)
        optimizer.param_groups[0]["lr"] = rate * job.schedule(step) * (500 if now == "high rate" else 1)
        if now == "overwritten weight":
            nn.init.normal_(layers[-1].weight, std=0.7)
        for _ in range(count := job.microbatches(step)):
            x, y = _spoil(job.batch(step), now)
            scaler.scale(job.loss(model(x), y) / count).backward()  # type: ignore[no-untyped-call]
        if job.clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
