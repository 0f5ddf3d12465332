"""The reference models. With `other_kernel`, each takes its main sums in another order."""

import math
import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

CLASSES = 10
CHOSEN_EXPERTS = 2


@dataclass(frozen=True)
class Shape:
    width: int
    layers: int
    heads: int
    vocabulary: int
    batch: int
    length: int

    @classmethod
    def draw(cls, seed: int) -> "Shape":
        choose = random.Random(seed).choice
        return cls(
            width=choose((32, 48, 64, 96)),
            layers=choose((2, 2, 3, 4)),
            heads=choose((2, 4)),
            vocabulary=choose((101, 256, 500)),
            batch=choose((8, 12, 16)),
            length=choose((16, 20, 24)),
        )


def widen(x: Tensor) -> Tensor:
    """In float32 at least. Unlike `float()`, it leaves float64 as it is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rotate(x: Tensor) -> Tensor:
    """Rotary position embedding, of a tensor of [batch, heads, length, head width]."""
    half = x.shape[-1] // 2
    angles = torch.outer(torch.arange(x.shape[-2]), 10000.0 ** (-torch.arange(half) / half))
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x[..., :half], x[..., half:]
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


class Attention(nn.Module):
    """Causal with rotary positions, or else bidirectional with biases."""

    def __init__(self, shape: Shape, is_causal: bool, other_kernel: bool) -> None:
        super().__init__()
        self.head_width, self.is_causal, self.other_kernel = shape.width // shape.heads, is_causal, other_kernel
        self.query, self.key, self.value, self.out = (
            nn.Linear(shape.width, shape.width, bias=not is_causal) for _ in range(4)
        )

    def forward(self, x: Tensor, visible: Tensor) -> Any:
        query, key, value = (
            projection(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        if self.is_causal:
            query, key = rotate(query), rotate(key)
        if self.other_kernel:
            mask = None if self.is_causal else visible
            mixed = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=self.is_causal)
        else:
            scores = (query @ key.transpose(-1, -2) / math.sqrt(self.head_width)).masked_fill(~visible, -math.inf)
            mixed = widen(scores).softmax(-1).to(value.dtype) @ value
        return self.out(mixed.transpose(1, 2).flatten(2))


class GatedMlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, 2 * width, bias=False)
        self.up = nn.Linear(width, 2 * width, bias=False)
        self.activation = nn.SiLU()
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.activation, self.down = nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Any:
        return self.down(self.activation(self.up(x)))


class Experts(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, 4, bias=False)
        self.experts = nn.ModuleList(Mlp(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        scores, choices = widen(self.router(tokens)).topk(CHOSEN_EXPERTS)
        shares = scores.softmax(-1).to(x.dtype)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(choices == number)
            mixed = mixed.index_add(0, rows, expert(tokens[rows]) * shares[rows, places, None])
        return mixed.view_as(x)


class Block(nn.Module):
    """A decoder normalises before each branch, and an encoder after each sum."""

    def __init__(self, shape: Shape, architecture: str, other_kernel: bool) -> None:
        super().__init__()
        self.is_causal = architecture != "encoder"
        norm = nn.RMSNorm if architecture == "decoder" else nn.LayerNorm
        self.attention_norm = norm(shape.width, eps=1e-5)
        self.attention = Attention(shape, self.is_causal, other_kernel)
        self.mlp_norm = norm(shape.width, eps=1e-5)
        self.mlp: nn.Module
        if architecture == "encoder":
            self.mlp = Mlp(shape.width, 4 * shape.width)
        else:
            self.mlp = GatedMlp(shape.width) if architecture == "decoder" else Experts(shape.width)

    def forward(self, x: Tensor, visible: Tensor) -> Any:
        if self.is_causal:
            x = x + self.attention(self.attention_norm(x), visible)
            return x + self.mlp(self.mlp_norm(x))
        x = self.attention_norm(x + self.attention(x, visible))
        return self.mlp_norm(x + self.mlp(x))


class Transformer(nn.Module):
    """The decoder, the mixture of experts, and the encoder, for which token 0 is padding."""

    def __init__(self, shape: Shape, architecture: str, other_kernel: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Embedding(shape.length, shape.width) if architecture == "encoder" else None
        self.blocks = nn.ModuleList(Block(shape, architecture, other_kernel) for _ in range(shape.layers))
        self.norm = (nn.RMSNorm if architecture == "decoder" else nn.LayerNorm)(shape.width, eps=1e-5)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        # A small embedding, as real models have, lets the blocks and their rounding dominate the residual stream.
        for table in (self.embedding, self.positions):
            if table is not None:
                nn.init.normal_(table.weight, std=0.05)

    def forward(self, tokens: Tensor) -> Any:
        x, places = self.embedding(tokens), torch.arange(tokens.shape[1])
        if self.positions is None:
            visible = places[:, None] >= places
        else:
            x, visible = self.norm(x + self.positions(places)), (tokens != 0)[:, None, None]
        for block in self.blocks:
            x = block(x, visible)
        return self.head(self.norm(x) if self.positions is None else x)


class SplitConv(nn.Conv2d):
    """Sums each half of the input channels by itself."""

    def forward(self, input: Tensor) -> Tensor:
        halves = zip(input.chunk(2, 1), self.weight.chunk(2, 1), strict=True)
        first, second = (functional.conv2d(x, weight, padding=1) for x, weight in halves)
        return first + second


class Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int, is_pooled: bool, other_kernel: bool) -> None:
        super().__init__()
        self.conv = (SplitConv if other_kernel else nn.Conv2d)(inputs, outputs, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        self.activation = nn.ReLU()
        self.pool = nn.MaxPool2d(2) if is_pooled else None

    def forward(self, x: Tensor) -> Any:
        y = self.activation(self.norm(self.conv(x)))
        return x + y if self.pool is None else self.pool(y)


class Convolutional(nn.Module):
    def __init__(self, shape: Shape, other_kernel: bool) -> None:
        super().__init__()
        widths = [3, shape.width // 2] + [shape.width] * (shape.layers - 1)
        self.blocks = nn.ModuleList(Stage(widths[i], widths[i + 1], i < 2, other_kernel) for i in range(shape.layers))
        self.head = nn.Linear(shape.width, CLASSES)

    def forward(self, x: Tensor) -> Any:
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)))


class Recurrent(nn.Module):
    """The reference runs oneDNN's fused LSTM, and the other kernel is PyTorch's own loop."""

    def __init__(self, shape: Shape, other_kernel: bool) -> None:
        super().__init__()
        self.other_kernel = other_kernel
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(nn.LSTM(shape.width, shape.width, batch_first=True) for _ in range(2))
        self.head = nn.Linear(shape.width, shape.vocabulary)

    def forward(self, tokens: Tensor) -> Any:
        x = self.embedding(tokens)
        onednn: Any = torch.backends.mkldnn
        onednn.enabled = not self.other_kernel
        for block in self.blocks:
            x, _ = block(x)
        onednn.enabled = True
        return self.head(x)


def build(architecture: str, shape: Shape, other_kernel: bool) -> nn.Module:
    if architecture == "convolutional":
        return Convolutional(shape, other_kernel)
    if architecture == "recurrent":
        return Recurrent(shape, other_kernel)
    return Transformer(shape, architecture, other_kernel)
