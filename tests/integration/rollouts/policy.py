"""A small language model with a cache, and an RL job whose every part can be replaced."""

import copy
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, WIDTH, PROMPT = 200, 32, 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.drop, self.down = nn.Linear(WIDTH, 64), nn.Dropout(0.0), nn.Linear(64, WIDTH)

    def forward(self, x, allowed, cache):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        if cache is not None:
            k, v = cache[self] = (
                [torch.cat(two, 1) for two in zip(cache[self], (k, v), strict=True)] if self in cache else (k, v)
            )
        x = x + self.out(F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], allowed)[:, 0])
        return x + self.down(self.drop(F.gelu(self.up(x))))


class Policy(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(4096, WIDTH)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, mask, positions, cache=None, documents=None):
        columns = torch.arange(mask.shape[1])
        own = columns[-ids.shape[1] :, None]
        allowed = (columns <= own) & mask[:, None, None].bool() | (columns == own)
        if documents is not None:
            allowed = allowed & (documents()[:, None] == documents())
        x = self.words(ids) + self.places(positions)
        for block in self.blocks:
            x = block(x, allowed, cache)
        return self.head(x)


def positions_of(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


@dataclass
class Job:
    """Subclasses plant a fault by replacing a method."""

    dtype: torch.dtype = torch.float32
    steps: int = 3
    new: int = 5
    rows: int = 4
    rate: float = 1e-2
    temperature: float = 0.7

    def make_sampler(self):
        return copy.deepcopy(self.trainer).eval()

    def send_weights(self, step):
        self.sampler.load_state_dict(self.trainer.state_dict())

    def prompts(self):
        mask = (torch.arange(PROMPT) >= torch.arange(self.rows)[:, None] % 4).long()
        return torch.randint(1, VOCABULARY, mask.shape) * mask, mask

    def decode(self, ids, mask, cache):
        return self.sampler(ids, mask, positions_of(mask)[:, -ids.shape[1] :], cache)

    @torch.no_grad()
    def sample(self, ids, mask):
        cache, unread = {}, ids
        for _ in range(self.new):
            unread = torch.multinomial((self.decode(unread, mask, cache)[:, -1] / self.temperature).softmax(-1), 1)
            ids, mask = torch.cat([ids, unread], 1), F.pad(mask, (0, 1), value=1)
        return ids, mask

    def logits(self, ids, mask):
        return self.trainer(ids, mask, positions_of(mask)) / self.temperature

    def learn(self, ids, mask):
        scores = self.logits(ids, mask)[:, PROMPT - 1 : -1].log_softmax(-1).gather(-1, ids[:, PROMPT:, None])
        (scores[..., 0] * (ids[:, PROMPT:] % 2 - 0.5)).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def __call__(self):
        self.trainer = Policy().to(self.dtype)
        self.sampler = self.make_sampler()
        self.optimizer = torch.optim.Adam(self.trainer.parameters(), lr=self.rate)
        for step in range(self.steps):
            self.send_weights(step)
            self.learn(*self.sample(*self.prompts()))
