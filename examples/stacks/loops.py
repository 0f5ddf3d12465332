"""Training loops in one process: python loops.py autocast"""

from collections.abc import Iterable

import torch
from harness import STEPS, Model, adam, batches, loss_of, main, plant, sequences, step_counter, train
from torch import Tensor
from torch.utils.data import DataLoader


def autocast() -> Iterable[Tensor]:
    model = Model()
    optimizer = adam(model, model.blocks["1"].mlp.up)
    for tokens in batches():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model(tokens), tokens)
        loss.backward()
        optimizer.step()
    return model.parameters()


def scaler() -> Iterable[Tensor]:
    """The scale overflows float16 each time that it grows, so every other update is skipped."""
    model = Model()
    optimizer, updates = torch.optim.AdamW(model.parameters(), lr=1e-2), 0
    plant(model.blocks["1"].mlp.up, lambda: updates)
    scaling = torch.amp.GradScaler("cpu", 2.0**10, growth_factor=2.0**20, backoff_factor=2.0**-20, growth_interval=1)
    for tokens in batches():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model(tokens), tokens)
        scaling.scale(loss).backward()
        scaling.step(optimizer)
        scaling.update()
        updates += 1
    return model.parameters()


def accumulation() -> Iterable[Tensor]:
    model = Model()
    optimizer = adam(model, model.blocks["1"].mlp.up)
    for tokens in batches():
        optimizer.zero_grad()
        for part in tokens.chunk(2):
            (loss_of(model(part), part) / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return model.parameters()


def two_optimizers() -> Iterable[Tensor]:
    """Both calls follow one backward pass, so they are one step."""
    model = Model()
    optimizers = (
        torch.optim.SGD([weight for weight in model.parameters() if weight.ndim == 2], lr=0.1, momentum=0.9),
        torch.optim.AdamW([weight for weight in model.parameters() if weight.ndim == 1]),
    )
    plant(model.blocks["1"].mlp.up, step_counter(optimizers[-1]))
    for tokens in batches():
        model.zero_grad()
        loss_of(model(tokens), tokens).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model.parameters()


def _with_workers(method: str, count: int) -> Iterable[Tensor]:
    model = Model()
    loader = DataLoader(sequences(4 * STEPS), 4, shuffle=True, num_workers=count, multiprocessing_context=method)
    return train(model, adam(model, model.blocks["1"].mlp.up), loader)


def forked_workers() -> Iterable[Tensor]:
    return _with_workers("fork", 2)


def spawned_workers() -> Iterable[Tensor]:
    return _with_workers("spawn", 1)


JOBS = (autocast, scaler, accumulation, two_optimizers, forked_workers, spawned_workers)

if __name__ == "__main__":
    main(JOBS, __doc__)
