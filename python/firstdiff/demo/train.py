"""The job that `firstdiff demo` records: a small transformer learns to predict the next character.

With --sample-at it also prints some generated text. That looks harmless, and is the planted bug: sampling draws
from the global generator, so every later dropout mask changes. Giving it a generator of its own is the fix.
"""

import argparse
import warnings

# torch warns if numpy is absent, and this job has no use for it.
warnings.filterwarnings("ignore", "Failed to initialize NumPy")

import torch  # noqa: E402
from torch import Tensor, nn  # noqa: E402
from torch.nn import functional  # noqa: E402

TEXT = "two runs of one job should give the same bits, and when they do not, one op was the first to differ. " * 4
ALPHABET = sorted(set(TEXT))
TOKENS = torch.tensor([ALPHABET.index(character) for character in TEXT])
WIDTH, HEADS, CONTEXT, BATCH = 64, 4, 32, 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.dropout = nn.Dropout(0.1)

    def attend(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed: Tensor = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.out(self.attend(self.attention_norm(x))))
        hidden: Tensor = x + self.dropout(self.mlp(self.mlp_norm(x)))
        return hidden


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(ALPHABET), WIDTH)
        self.position = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, len(ALPHABET))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position(torch.arange(tokens.shape[1]))
        logits: Tensor = self.head(self.norm(self.blocks(x)))
        return logits


def batch_for(step: int) -> tuple[Tensor, Tensor]:
    starts = (step * BATCH + torch.arange(BATCH)) * 13 % (len(TOKENS) - CONTEXT)
    windows = TOKENS[starts[:, None] + torch.arange(CONTEXT + 1)]
    return windows[:, :-1], windows[:, 1:]


@torch.no_grad()
def sample(model: Transformer, length: int = 16) -> str:
    model.eval()
    tokens = TOKENS[None, :4]
    for _ in range(length):
        probabilities = model(tokens)[:, -1].softmax(-1)
        next_token = torch.multinomial(probabilities, 1)
        tokens = torch.cat([tokens, next_token], dim=1)
    model.train()
    return "".join(ALPHABET[token] for token in tokens[0].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--sample-at", type=int, metavar="STEP", help="print generated text before this step")
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is too small to gain from more
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for step in range(options.steps):
        if step == options.sample_at:
            print(f"  sample: {sample(model)!r}")
        inputs, targets = batch_for(step)
        loss = functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(f"{loss.item():.4f}")
    print("  losses:", *losses)


if __name__ == "__main__":
    main()
