"""Transformers' pretrained GPT-2, and a port of it with other names, layouts and kernels.

firstdiff record -o original -- python gpt2_port.py original
firstdiff record -o port -- python gpt2_port.py port [--bug gelu|epsilon|transpose]
firstdiff diff original port --tolerance auto
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoTokenizer, GPT2LMHeadModel

MODEL = "openai-community/gpt2"
TEXT = "A port is right when it computes what the original does, and not only when its samples read well. " * 4
BUGS = ("gelu", "epsilon", "transpose")


def linear(conv, transposes=True):
    """GPT-2 keeps its matrices as inputs by outputs."""
    layer = nn.utils.skip_init(nn.Linear, *conv.weight.shape)
    layer.weight.data.copy_(conv.weight.t() if transposes else conv.weight)
    layer.bias.data.copy_(conv.bias)
    return layer


def norm(source, epsilon=1e-5):
    layer = nn.LayerNorm(source.normalized_shape, epsilon)
    layer.load_state_dict(source.state_dict())
    return layer


class Layer(nn.Module):
    def __init__(self, block, bug):
        super().__init__()
        self.heads = block.attn.num_heads
        self.attention_norm, self.qkv = norm(block.ln_1), linear(block.attn.c_attn)
        self.mix = linear(block.attn.c_proj, transposes=bug != "transpose")
        self.feed_norm, self.up = norm(block.ln_2, 1e-6 if bug == "epsilon" else 1e-5), linear(block.mlp.c_fc)
        self.act, self.down = nn.GELU("none" if bug == "gelu" else "tanh"), linear(block.mlp.c_proj)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(self.act(self.up(self.feed_norm(x))))


class Port(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.words = nn.Embedding.from_pretrained(source.wte.weight.detach().clone(), freeze=False)
        self.places = nn.Embedding.from_pretrained(source.wpe.weight.detach().clone(), freeze=False)
        self.layers = nn.Sequential(*(Layer(block, bug if i == 3 else None) for i, block in enumerate(source.h)))
        self.last_norm = norm(source.ln_f)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        return F.linear(self.last_norm(self.layers(x)), self.words.weight)


def run(which, bug=None, steps=0):
    """With no steps, it is one forward pass."""
    model = GPT2LMHeadModel.from_pretrained(MODEL, attn_implementation="eager").eval()
    model = Port(model.transformer, bug) if which == "port" else model
    batches = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[0, :68].view(2, 2, 17)

    def logits_of(tokens):
        return model(tokens) if which == "port" else model(tokens, use_cache=False).logits

    if not steps:
        with torch.no_grad():
            logits_of(batches[0])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    for batch in batches[:steps]:
        F.cross_entropy(logits_of(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=("original", "port"))
    parser.add_argument("--bug", choices=BUGS, help="planted in the port's layer 3")
    parser.add_argument("--steps", type=int, choices=range(3), default=2)
    run(**vars(parser.parse_args()))
