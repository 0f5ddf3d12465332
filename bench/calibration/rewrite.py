"""The reference models as someone else would write them: a port, which is built from the reference's weights.

It has other names, transposed and fused weights, and norms, activations, convolutions and a loss written by hand.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import models
from .models import widen


def _copy(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))


class Leaf(nn.Module):
    """A module that stands for one or more of the reference's."""

    def __init__(self, *sources: nn.Module) -> None:
        super().__init__()
        self.sources = [id(source) for source in sources]


class Dense(Leaf):
    """Linear layers side by side, as one matrix of [inputs, outputs]."""

    def __init__(self, *sources: nn.Linear) -> None:
        super().__init__(*sources)
        self.kernel = _copy(torch.cat([source.weight for source in sources]).T)
        self.offset = None if sources[0].bias is None else _copy(torch.cat([source.bias for source in sources]))

    def forward(self, x: Tensor) -> Tensor:
        y = x @ self.kernel
        return y if self.offset is None else y + self.offset.to(y.dtype)


class Table(Leaf):
    def __init__(self, source: nn.Embedding) -> None:
        super().__init__(source)
        self.rows = _copy(source.weight)

    def forward(self, indices: Tensor) -> Tensor:
        return self.rows.index_select(0, indices.flatten()).view(*indices.shape, -1)


class Norm(Leaf):
    def __init__(self, source: nn.RMSNorm | nn.LayerNorm) -> None:
        super().__init__(source)
        self.scale = _copy(source.weight)
        self.offset = _copy(source.bias) if isinstance(source, nn.LayerNorm) else None

    def forward(self, x: Tensor) -> Tensor:
        wide = widen(x)
        if self.offset is not None:
            wide = wide - wide.mean(-1, keepdim=True)
        y = (wide / (wide.square().mean(-1, keepdim=True) + 1e-5).sqrt()).to(x.dtype) * self.scale
        return y if self.offset is None else y + self.offset


class Swish(Leaf):
    def forward(self, x: Tensor) -> Tensor:
        return x * x.sigmoid()


class Gelu(Leaf):
    def forward(self, x: Tensor) -> Tensor:
        wide = widen(x)
        return (0.5 * wide * (1 + torch.erf(wide / math.sqrt(2)))).to(x.dtype)


class Rectifier(Leaf):
    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, x, 0)


class SelfAttention(nn.Module):
    def __init__(self, source: models.Attention) -> None:
        super().__init__()
        self.head_width, self.is_rotary = source.head_width, source.is_causal
        self.qkv, self.proj = Dense(source.query, source.key, source.value), Dense(source.out)

    def forward(self, x: Tensor, bias: Tensor) -> Any:
        query, key, value = self.qkv(x).unflatten(-1, (3, -1, self.head_width)).permute(2, 0, 3, 1, 4)
        if self.is_rotary:
            query, key = models.rotate(query), models.rotate(key)
        scores = torch.einsum("bhqd,bhkd->bhqk", query * self.head_width**-0.5, key)
        shares = (widen(scores) + bias).softmax(-1).to(value.dtype)
        return self.proj(torch.einsum("bhqk,bhkd->bqhd", shares, value).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.is_gated = isinstance(source, models.GatedMlp)
        self.fc1 = Dense(source.gate, source.up) if self.is_gated else Dense(source.up)
        self.act = (Swish if self.is_gated else Gelu)(source.activation)
        self.fc2 = Dense(source.down)

    def forward(self, x: Tensor) -> Any:
        if not self.is_gated:
            return self.fc2(self.act(self.fc1(x)))
        gate, linear = self.fc1(x).chunk(2, -1)
        return self.fc2(linear * self.act(gate))


class Mixture(nn.Module):
    """Sorts the tokens by expert, where the reference searches for each expert's."""

    def __init__(self, source: models.Experts) -> None:
        super().__init__()
        self.switch = Dense(source.router)
        self.ffns = nn.ModuleList(FeedForward(expert) for expert in source.experts)

    def forward(self, x: Tensor) -> Any:
        tokens = x.reshape(-1, x.shape[-1])
        scores, choices = widen(self.switch(tokens)).topk(models.CHOSEN_EXPERTS)
        order = choices.flatten().argsort(stable=True)
        counts = choices.flatten().bincount(minlength=len(self.ffns)).tolist()
        groups = torch.split(tokens[order // models.CHOSEN_EXPERTS], counts)
        results = torch.cat([ffn(group) for ffn, group in zip(self.ffns, groups, strict=True)])
        results = results[order.argsort()].view(*choices.shape, -1)
        return (results * scores.softmax(-1)[..., None]).sum(1).to(x.dtype).view_as(x)


class Layer(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.is_norm_first = source.is_causal
        self.ln1, self.attn = Norm(source.attention_norm), SelfAttention(source.attention)
        self.ln2 = Norm(source.mlp_norm)
        self.ffn = Mixture(source.mlp) if isinstance(source.mlp, models.Experts) else FeedForward(source.mlp)

    def forward(self, x: Tensor, bias: Tensor) -> Any:
        if self.is_norm_first:
            x = self.attn(self.ln1(x), bias) + x
            return self.ffn(self.ln2(x)) + x
        x = self.ln1(self.attn(x, bias) + x)
        return self.ln2(self.ffn(x) + x)


class LanguageModel(nn.Module):
    def __init__(self, source: models.Transformer) -> None:
        super().__init__()
        self.wte = Table(source.embedding)
        self.wpe = None if source.positions is None else Table(source.positions)
        self.layers = nn.ModuleList(Layer(block) for block in source.blocks)
        self.ln, self.unembed = Norm(source.norm), Dense(source.head)

    def forward(self, tokens: Tensor) -> Any:
        x, length = self.wte(tokens), tokens.shape[1]
        if self.wpe is None:
            bias = torch.full((length, length), -1e9).triu(1)
        else:
            x, bias = self.ln(self.wpe(torch.arange(length)) + x), (tokens == 0)[:, None, None] * -1e9
        for layer in self.layers:
            x = layer(x, bias)
        return self.unembed(self.ln(x) if self.wpe is None else x)


class PatchProduct(Leaf):
    """A convolution, as a product with the image's patches."""

    def __init__(self, source: nn.Conv2d) -> None:
        super().__init__(source)
        self.kernel = _copy(source.weight.flatten(1).T)

    def forward(self, x: Tensor) -> Tensor:
        y = functional.unfold(x, 3, padding=1).transpose(1, 2) @ self.kernel
        return y.transpose(1, 2).reshape(len(x), -1, *x.shape[2:]).contiguous()


class BatchNorm(Leaf):
    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.scale, self.offset = _copy(source.weight), _copy(source.bias)
        self.mean, self.variance = nn.Buffer(source.running_mean.clone()), nn.Buffer(source.running_var.clone())
        self.batches = nn.Buffer(source.num_batches_tracked.clone())

    def forward(self, x: Tensor) -> Tensor:
        wide = widen(x).movedim(1, -1)
        mean: Tensor = self.mean
        variance: Tensor = self.variance
        if self.training:
            mean = wide.mean((0, 1, 2))
            variance = (wide - mean).square().mean((0, 1, 2))
            count = x.numel() // len(mean)
            with torch.no_grad():
                self.mean.copy_(0.9 * widen(self.mean) + 0.1 * mean)
                self.variance.copy_(0.9 * widen(self.variance) + 0.1 * variance * count / (count - 1))
                self.batches.add_(1)
        return ((wide - mean) / (variance + 1e-5).sqrt() * self.scale + self.offset).movedim(-1, 1).to(x.dtype)


class Downsample(Leaf):
    def forward(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(x, 2)  # `amax` would share the gradient among ties, which is other mathematics


class Unit(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.filter, self.bn, self.act = PatchProduct(source.conv), BatchNorm(source.norm), Rectifier(source.activation)
        self.shrink = None if source.pool is None else Downsample(source.pool)

    def forward(self, x: Tensor) -> Any:
        y = self.act(self.bn(self.filter(x)))
        return y + x if self.shrink is None else self.shrink(y)


class Classifier(nn.Module):
    def __init__(self, source: models.Convolutional) -> None:
        super().__init__()
        self.features = nn.Sequential(*(Unit(stage) for stage in source.blocks))
        self.fc = Dense(source.head)

    def forward(self, x: Tensor) -> Any:
        return self.fc(self.features(x).flatten(2).mean(-1))


class Lstm(Leaf):
    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.input_kernel, self.state_kernel = _copy(source.weight_ih_l0.T), _copy(source.weight_hh_l0.T)
        self.input_offset, self.state_offset = _copy(source.bias_ih_l0), _copy(source.bias_hh_l0)

    def forward(self, x: Tensor) -> Tensor:
        state = cell = torch.zeros_like(x[:, 0])
        states = []
        for driven in (x @ self.input_kernel + (self.input_offset + self.state_offset)).unbind(1):
            admit, keep, candidate, emit = (driven + state @ self.state_kernel).chunk(4, -1)
            cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
            state = emit.sigmoid() * cell.tanh()
            states.append(state)
        return torch.stack(states, 1)


def port(model: nn.Module) -> tuple[nn.Module, dict[str, list[str]]]:
    """The rewritten model, and for each of its leaves the reference's names for it."""
    ported: nn.Module
    if isinstance(model, models.Recurrent):
        ported = nn.Sequential(Table(model.embedding), *(Lstm(block) for block in model.blocks), Dense(model.head))
    elif isinstance(model, models.Convolutional):
        ported = Classifier(model)
    else:
        assert isinstance(model, models.Transformer)
        ported = LanguageModel(model)
    names = {id(module): name for name, module in model.named_modules()}
    leaves = ((name, module) for name, module in ported.named_modules() if isinstance(module, Leaf))
    return ported, {name: [names[source] for source in leaf.sources] for name, leaf in leaves}


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return (logits.logsumexp(-1) - logits.gather(-1, targets[:, None])[:, 0]).mean()
