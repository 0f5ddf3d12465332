"""Healthy models of many kinds, on which an audit must find nothing. Each returns its module and its loss."""

from collections.abc import Callable
from typing import Any

import torch
from llama import Llama, Shape
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

Job = tuple[nn.Module, Callable[[], Tensor]]


def _randn(model: nn.Module, *shape: int) -> Tensor:
    return torch.randn(shape).to(next(model.parameters()).dtype)


def llama() -> Job:
    model = Llama(Shape(width=64, hidden=172, heads=4, layers=1, vocabulary=512, batch=4, tokens=64))
    # Real text repeats a few tokens often, which makes the embedding's gradient a long sum.
    tokens = (torch.rand(4, 65) ** 8 * 512).long()
    return model, lambda: F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def convolutional() -> Job:
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, groups=8), nn.GroupNorm(2, 8), nn.Hardswish(), nn.Upsample(scale_factor=1.5)),
        *(nn.ConvTranspose2d(8, 8, 2, 2), nn.InstanceNorm2d(8), nn.PReLU(), nn.AvgPool2d(2), nn.Dropout2d(0.1)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(72, 10)),
    )
    images = (torch.randn(8, 3, 24, 24) + 3).contiguous(memory_format=torch.channels_last)
    return model, lambda: F.cross_entropy(
        model(images.to(next(model.parameters()))), torch.arange(8), label_smoothing=0.1
    )


def encoder() -> Job:
    """Some rows are masked whole, by a large number."""
    model = nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True)
    mask = torch.zeros(24, 24).masked_fill(torch.rand(24, 24) < torch.linspace(0, 2, 24)[:, None], -1e4)
    return model, lambda: F.mse_loss(model(x := _randn(model, 4, 24, 32), mask.to(x.dtype)).float(), x.float())


def recurrent() -> Job:
    model = nn.Sequential(nn.LSTM(8, 16, 2, bidirectional=True), nn.GRU(32, 12))

    def loss() -> Tensor:
        scores = model[1](model[0](_randn(model, 12, 3, 8))[0].to(next(model.parameters()).dtype))[0]
        return F.ctc_loss(
            scores.float().log_softmax(-1), torch.randint(1, 12, (3, 4)), *torch.tensor([[12, 9, 7], [4, 3, 1]])
        )

    return model, loss


def experts() -> Job:
    model = nn.Sequential(nn.EmbeddingBag(50, 16), nn.Linear(16, 4), *(nn.Linear(16, 16) for _ in range(4)))

    def loss() -> Tensor:
        x = model[0](torch.randint(50, (256, 12)))
        gates, chosen = model[1](x).softmax(-1).topk(2)
        output = torch.zeros_like(x)
        for number in range(4):
            rows, slots = torch.where(chosen == number)
            output.index_add_(0, rows, (model[2 + number](x[rows]) * gates[rows, slots, None]).to(x.dtype))
        spread: Tensor = x.sort().values.diff().abs().mean()
        return F.normalize(output).cumsum(0).std() + output.logsumexp(-1).mean() + spread

    return model, loss


def spectral() -> Job:
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), nn.Softplus())

    def loss() -> Tensor:
        x = checkpoint(model, _randn(model, 16, 32), use_reentrant=False).float()
        with torch.autocast("cpu", enabled=False):
            factor = torch.linalg.cholesky(x @ x.T + torch.eye(16))
            terms = torch.fft.rfft(x).abs(), factor.diagonal().log(), torch.linalg.svdvals(x), torch.cdist(x, x)
        return torch.stack([term.mean() for term in terms]).sum()

    return model, loss


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        scale = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        context.save_for_backward(x, weight, scale)
        return (x * scale).to(x.dtype) * weight

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, scale = context.saved_tensors
        normed, inner = x * scale, gradient * weight
        return scale * (inner - normed * (inner * normed).mean(-1, keepdim=True)), (gradient * normed).sum(0)


class _SaturatedTanh(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(y := (8 * x).tanh())
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return 8 * gradient * (1 - context.saved_tensors[0].square())  # type: ignore[no-any-return]


class _ReluLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight, y := (x @ weight.T).relu())
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, y = context.saved_tensors
        gradient = gradient * (y > 0)
        return gradient @ weight.to(y.dtype), gradient.T @ x.to(y.dtype)


class _RowMaximum(torch.autograd.Function):
    """Its inputs are often tied, where it has no derivative."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y, context.where = x.max(-1, keepdim=True)
        context.shape = x.shape
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient.new_zeros(context.shape).scatter(-1, context.where, gradient)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> Tensor:
        context.slope = (logits.float().softmax(-1) - F.one_hot(targets, logits.shape[1])) / len(targets)
        return F.cross_entropy(logits.float(), targets)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.slope, None


def hand_written() -> Job:
    model = nn.Sequential(nn.Linear(32, 48), nn.LayerNorm(48), nn.Linear(48, 24))
    functions: list[Any] = [_RMSNorm, _SaturatedTanh, _ReluLinear, _RowMaximum, _CrossEntropy]
    norm, tanh, relu_linear, maximum, cross_entropy = (function.apply for function in functions)

    def loss() -> Tensor:
        x = tanh(norm(model[0](_randn(model, 40, 32)), model[1].weight))
        logits = relu_linear(x + maximum(x), model[2].weight)
        return cross_entropy(logits, torch.randint(24, (40,)))  # type: ignore[no-any-return]

    return model, loss


JOBS = (llama, convolutional, encoder, recurrent, experts, spectral, hand_written)
