"""The whole fingerprint of a tensor that no cache holds, against PyTorch's own passes over it."""

import functools
import statistics
from collections.abc import Callable

import torch
from timing import cpu_seconds, median_ratio, print_table, take_turns

import firstdiff

BYTES = 256 << 20
COLUMNS = 8192
LIMIT = 1.5


def _check(tensor: torch.Tensor) -> None:
    """A fast wrong answer is no result."""
    whole = firstdiff.fingerprint(tensor)
    norm = torch.linalg.vector_norm(tensor, dim=1, dtype=torch.float32).double().square().sum().sqrt().item()
    if abs(whole.norm - norm) > 1e-3 * norm or firstdiff.fingerprint(tensor.t().contiguous().t()) != whole:
        raise SystemExit(f"the fingerprint of a {tensor.dtype} tensor is wrong, so it is not timed")


def _measure(dtype: torch.dtype, rounds: int) -> dict[str, list[float]]:
    tensor = torch.randn(BYTES // dtype.itemsize // COLUMNS, COLUMNS, dtype=dtype)
    _check(tensor)
    works: dict[str, Callable[[], object]] = {
        "sum": tensor.sum,
        "hash": functools.partial(torch.hash_tensor, tensor),
        "fingerprint": functools.partial(firstdiff.fingerprint, tensor),
        "transposed": functools.partial(firstdiff.fingerprint, tensor.t()),
    }
    return take_turns({name: functools.partial(cpu_seconds, work) for name, work in works.items()}, rounds)


def run(rounds: int) -> list[str]:
    """Prints the figures, and returns the limits that they miss."""
    rows, misses = [], []
    for dtype in (torch.float32, torch.bfloat16):
        name = str(dtype).removeprefix("torch.")
        times = _measure(dtype, rounds)
        over_sum = median_ratio(times["fingerprint"], times["sum"])
        rows.append(
            {
                "dtype": name,
                "GB/s": f"{BYTES / statistics.median(times['fingerprint']) / 1e9:.1f}",
                "/ torch.sum": f"{over_sum:.2f}x",
                "/ torch.hash_tensor": f"{median_ratio(times['fingerprint'], times['hash']):.2f}x",
                "transposed / contiguous": f"{median_ratio(times['transposed'], times['fingerprint']):.2f}x",
            }
        )
        if over_sum > LIMIT:
            misses.append(f"the {name} fingerprint takes {over_sum:.2f}x the time of torch.sum; the limit is {LIMIT}x")
    print_table(f"Fingerprint of {BYTES >> 20} MB", rows)
    return misses
