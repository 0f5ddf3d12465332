"""What firstdiff costs on a GPU, against the targets for an H100. docs/reference/benchmarks.md has the method."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Literal

import torch
from llama import Llama, Shape
from timing import print_table
from torch.nn import functional

import firstdiff

Level = Literal["full", "light"]

ROUNDS = 7
COLUMNS = 8192
LEAST_BANDWIDTH = 0.8
MOST_COST: dict[Level, float] = {"full": 1.3, "light": 1.05}
LARGE = Shape(width=2048, hidden=5632, heads=16, layers=8, vocabulary=32000, batch=4, tokens=2048)
SMALL = Shape(width=1024, hidden=2816, heads=8, layers=4, vocabulary=8000, batch=2, tokens=1024)


def _gpu_seconds(work: Callable[[], object]) -> float:
    """The GPU is kept busy while the host gets the work ready, so that this is not timed."""
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    times = []
    for _ in range(ROUNDS + 1):
        torch.cuda._sleep(2_000_000)  # type: ignore[no-untyped-call]
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times[1:])


def _bandwidth(dtype: torch.dtype, size: int) -> dict[str, str]:
    tensor = torch.randn(size // dtype.itemsize // COLUMNS, COLUMNS, dtype=dtype, device="cuda")
    if firstdiff.fingerprint(tensor[:1024]) != firstdiff.fingerprint(tensor[:1024].cpu()):
        raise SystemExit(f"the fingerprint of a {dtype} tensor is wrong, so it is not timed")
    copying = 2 * size / _gpu_seconds(functools.partial(torch.empty_like(tensor).copy_, tensor))
    dense, transposed = (
        size / _gpu_seconds(functools.partial(firstdiff.fingerprint, view)) for view in (tensor, tensor.t())
    )
    return {
        "dtype": str(dtype).removeprefix("torch."),
        "GB/s": f"{dense / 1e9:.0f}",
        "of a copy's": f"{dense / copying:.0%}",
        "transposed": f"{transposed / copying:.0%}",
        "target": f"{LEAST_BANDWIDTH:.0%}, {'met' if dense / copying >= LEAST_BANDWIDTH else 'missed'}",
    }


def training_step(shape: Shape) -> Callable[[], None]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Llama(shape).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        tokens = torch.randint(shape.vocabulary, (shape.batch, shape.tokens + 1), device="cuda")
        logits = model(tokens[:, :-1])
        torch.autograd.backward(functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()))
        optimizer.step()
        optimizer.zero_grad()

    return step


def _step_seconds(shape: Shape) -> float:
    step, start = training_step(shape), 0.0
    for number in range(-2, ROUNDS):
        if number == 0:
            torch.cuda.synchronize()
            start = time.perf_counter()
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / ROUNDS


def _training(shape: Shape, level: Level, plain: float) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as run:
        with firstdiff.record(run, level=level):
            recorded = _step_seconds(shape)
        report = firstdiff.diff(run, run)
    if report.verdict != "identical" or report.compared.unfingerprinted:
        raise SystemExit("the trace of the recorded steps is not whole, so they are not timed")
    return {
        "level": level,
        "width": str(shape.width),
        "plain step": f"{plain * 1e3:.1f} ms",
        "recorded / plain": f"{recorded / plain:.2f}x",
        "target": f"{MOST_COST[level]}x, {'met' if recorded / plain <= MOST_COST[level] else 'missed'}",
    }


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU, and a CUDA build of torch")
    free, _ = torch.cuda.mem_get_info()
    size = min(4 << 30, free // 4)
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}")
    print_table(f"Fingerprint of {size >> 20} MB", [_bandwidth(kind, size) for kind in (torch.float32, torch.bfloat16)])
    shape = LARGE if free > 32 << 30 else SMALL
    # The plain steps go first, while nothing of PyTorch's is wrapped.
    plain = _step_seconds(shape)
    print_table("Llama step in bfloat16", [_training(shape, level, plain) for level in MOST_COST])


if __name__ == "__main__":
    main()
