"""Forks just as another thread starts its ops, and prints each child's exit code."""

import multiprocessing
import threading

import torch

layer, rows = torch.nn.Linear(4, 4), torch.ones(2, 4)


def evaluate(done):
    while not done.is_set():
        rows.sum()


def learn():
    layer(rows).sum().backward()


# The first backward pass imports much.
learn()
for _ in range(16):
    done = threading.Event()
    threading.Thread(target=evaluate, args=(done,)).start()
    child = multiprocessing.get_context("fork").Process(target=learn, daemon=True)
    child.start()
    done.set()
    child.join(30)
    print(child.exitcode, flush=True)
