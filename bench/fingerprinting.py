"""The whole fingerprint of a tensor that no cache holds, against PyTorch's own passes over it."""

import functools
import os
import statistics
import time
from collections.abc import Callable

import torch
from timing import cpu_seconds, median_ratio, print_table, take_turns

import firstdiff

BYTES = 256 << 20
COLUMNS = 8192
# Rows of a Llama's MLP. Unlike the others, they are no multiple of the fingerprint's block.
ODD_ROWS = 11008
LIMIT, TRANSPOSED_LIMIT = 1.25, 2


def _check(tensor: torch.Tensor) -> None:
    """A fast wrong answer is no result."""
    whole = firstdiff.fingerprint(tensor)
    norm = torch.linalg.vector_norm(tensor, dim=1, dtype=torch.float32).double().square().sum().sqrt().item()
    if abs(whole.norm - norm) > 1e-3 * norm or firstdiff.fingerprint(tensor.t().contiguous().t()) != whole:
        raise SystemExit(f"the fingerprint of a {tensor.dtype} tensor is wrong, so it is not timed")


def _measure(dtype: torch.dtype, rounds: int) -> dict[str, list[float]]:
    tensor = torch.randn(BYTES // dtype.itemsize // COLUMNS, COLUMNS, dtype=dtype)
    odd = tensor.view(-1)[: tensor.numel() // ODD_ROWS * ODD_ROWS].view(ODD_ROWS, -1)
    _check(tensor)
    _check(odd)
    works: dict[str, Callable[[], object]] = {
        "sum": tensor.sum,
        "hash": functools.partial(torch.hash_tensor, tensor),
        "fingerprint": functools.partial(firstdiff.fingerprint, tensor),
        "transposed": functools.partial(firstdiff.fingerprint, tensor.t()),
        "odd": functools.partial(firstdiff.fingerprint, odd.t()),
    }
    times = take_turns({name: functools.partial(cpu_seconds, work) for name, work in works.items()}, rounds)
    return times | _measure_threads(tensor, rounds)


def _wall_seconds(tensor: torch.Tensor, threads: int) -> float:
    torch.set_num_threads(threads)
    start = time.perf_counter()
    firstdiff.fingerprint(tensor)
    return time.perf_counter() - start


def _measure_threads(tensor: torch.Tensor, rounds: int) -> dict[str, list[float]]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    try:
        return take_turns({f"{n} threads": functools.partial(_wall_seconds, tensor, n) for n in (1, 2)}, rounds)
    finally:
        torch.set_num_threads(1)
        os.sched_setaffinity(0, cores)


def run(rounds: int) -> list[str]:
    """Prints the figures, and returns the limits that they miss."""
    rows, misses = [], []
    for dtype in (torch.float32, torch.bfloat16):
        name = str(dtype).removeprefix("torch.")
        times = _measure(dtype, rounds)
        over_sum = median_ratio(times["fingerprint"], times["sum"])
        transposed, odd = (median_ratio(times[way], times["fingerprint"]) for way in ("transposed", "odd"))
        rows.append(
            {
                "dtype": name,
                "GB/s": f"{BYTES / statistics.median(times['fingerprint']) / 1e9:.1f}",
                "/ torch.sum": f"{over_sum:.2f}x",
                "/ torch.hash_tensor": f"{median_ratio(times['fingerprint'], times['hash']):.2f}x",
                "transposed / contiguous": f"{transposed:.2f}x",
                f"the same, {ODD_ROWS} rows": f"{odd:.2f}x",
                "2 threads / 1, by the clock": f"{median_ratio(times['2 threads'], times['1 threads']):.2f}x",
            }
        )
        if over_sum > LIMIT:
            misses.append(f"the {name} fingerprint takes {over_sum:.2f}x the time of torch.sum; the limit is {LIMIT}x")
        if (worst := max(transposed, odd)) > TRANSPOSED_LIMIT:
            misses.append(f"a transposed {name} tensor takes {worst:.2f}x as long; the limit is {TRANSPOSED_LIMIT}x")
    print_table(f"Fingerprint of {BYTES >> 20} MB", rows)
    return misses
