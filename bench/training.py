"""A training step that is recorded at each level, against a plain one and one under PyTorch's DebugMode.

Each runs in a process of its own, so that the plain step is free of firstdiff's wrappers and of the others' heaps.
"""

import contextlib
import functools
import hashlib
import json
import multiprocessing
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import footprint
import opguard_step
import torch
from llama import Shape, Training
from timing import cpu_seconds, median_ratio, print_table, take_turns

from firstdiff._library import PACKAGE
from firstdiff._record import bindings


class Case(NamedTuple):
    shape: Shape
    steps: int  # to a turn
    limit: float  # of recording every op
    light_limit: float = 1.02


EMPTY, REREAD, DEBUG = "empty callback", "FIRSTDIFF_REREAD=1", "DebugMode"
RIVALS = (*footprint.WAYS, REREAD, EMPTY)
CASES = (
    Case(Shape(width=32, hidden=88, heads=4, layers=4, vocabulary=256, batch=2, tokens=32), 8, 1.7, 1.1),
    Case(Shape(width=256, hidden=688, heads=4, layers=4, vocabulary=2048, batch=4, tokens=128), 1, 1.15),
    Case(Shape(width=768, hidden=2048, heads=12, layers=4, vocabulary=2048, batch=2, tokens=128), 1, 1.15),
)
MOST_BYTES_AN_OP = 128
# It is slow, and so far off that a few turns place it.
DEBUG_ROUNDS = 2
# By default glibc gives memory back at moments that differ by process, and the page faults swamp a few percent.
STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
Processes = dict[str, ProcessPoolExecutor]


@contextlib.contextmanager
def measured(mode: str, run: Path) -> Iterator[None]:
    """Puts this process in one of the modes."""
    os.environ["FIRSTDIFF_REREAD"] = str(int(mode == REREAD))
    with footprint.recording("full" if mode == REREAD else mode, run), contextlib.ExitStack() as stack:
        if mode == EMPTY:
            # With no recording open, the hook's callbacks are given inputs and outputs, and return at once.
            bindings.load().listen(True, False)
            stack.callback(bindings.load().listen, False, False)
        yield


class Worker:
    """What one of the processes is in the middle of."""

    training: Training
    mode: str
    recording = contextlib.ExitStack()

    @classmethod
    def start(cls, mode: str, shape: Shape, run: Path) -> None:
        torch.set_num_threads(1)
        cls.recording.enter_context(measured(mode, run))
        cls.mode, cls.training = mode, Training(shape)

    @classmethod
    def step_in_debug_mode(cls) -> None:
        from torch.utils._debug_mode import DebugMode

        with DebugMode(), DebugMode.log_tensor_hashes(hash_fn="hash_tensor", hash_inputs=True):
            cls.training.step()

    @classmethod
    def take_turn(cls, steps: int) -> float:
        return cpu_seconds(cls.step_in_debug_mode if cls.mode == DEBUG else cls.training.step, steps)

    @classmethod
    def finish(cls) -> str:
        """Returns a hash of the weights."""
        cls.recording.close()
        weights = torch.nn.utils.parameters_to_vector(cls.training.model.parameters())
        del cls.training
        return hashlib.sha256(weights.detach().numpy().tobytes()).hexdigest()


def _turn_of(process: ProcessPoolExecutor, steps: int) -> float:
    return process.submit(Worker.take_turn, steps).result()


def _against_plain(
    processes: Processes, rivals: Sequence[str], case: Case, rounds: int, folder: Path
) -> tuple[float, dict[str, float]]:
    """The seconds of a plain step, and each rival's ratio to it."""
    chosen = {mode: processes[mode] for mode in ("plain", *rivals)}
    for mode, process in chosen.items():
        process.submit(Worker.start, mode, case.shape, folder / mode).result()
    turns = {mode: functools.partial(_turn_of, process, case.steps) for mode, process in chosen.items()}
    times = take_turns(turns, rounds)
    if len({process.submit(Worker.finish).result() for process in chosen.values()}) != 1:
        raise SystemExit(f"at width {case.shape.width}, one of {rivals} ends with other weights than the plain steps")
    return statistics.median(times["plain"]), {mode: median_ratio(times[mode], times["plain"]) for mode in rivals}


def _count_ops(run: Path, steps: int) -> int:
    """As `firstdiff diff` counts them, which also shows that the trace is whole."""
    command = [str(PACKAGE / "bin" / "firstdiff"), "diff", "--json", str(run), str(run)]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    if report["compared"]["steps"] < steps:
        raise SystemExit(f"the trace holds {report['compared']['steps']} steps of {steps}")
    return int(report["compared"]["ops"])


def _size_of(run: Path) -> int:
    return sum(path.stat().st_size for path in run.glob("process-*.fdt"))


def _measure(processes: Processes, case: Case, rounds: int, misses: list[str]) -> dict[str, str]:
    steps, width = (rounds + 1) * case.steps, case.shape.width
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seconds, costs = _against_plain(processes, RIVALS, case, rounds, folder)
        ops = _count_ops(folder / "full", steps)
        size, light_size = _size_of(folder / "full") / ops, _size_of(folder / "light") / steps
        read = [sum(footprint.megabytes_read(folder / mode).values()) for mode in ("full", REREAD, "light")]
        costs |= _against_plain(processes, [DEBUG], case, min(rounds, DEBUG_ROUNDS), folder)[1]
    for mode in footprint.WAYS:
        limit = case.light_limit if mode == "light" else case.limit
        if costs[mode] > limit:
            misses.append(f"recording ({mode}) at width {width} costs {costs[mode]:.3f}x; the limit is {limit}x")
    if size > MOST_BYTES_AN_OP:
        misses.append(f"an op takes {size:.1f} bytes at width {width}; the limit is {MOST_BYTES_AN_OP}")
    return {
        "width": str(width),
        "plain step": f"{seconds * 1e3:.1f} ms",
        **{mode: f"{costs[mode]:.3f}x" for mode in RIVALS},
        DEBUG: f"{costs[DEBUG]:.1f}x",
        "limits": f"{case.limit}x, {case.light_limit}x",
        "ops a step": str(ops // steps),
        f"bytes an op (limit {MOST_BYTES_AN_OP})": f"{size:.0f}",
        "MB read: full, reread, light": ", ".join(f"{each:.0f}" for each in read),
        "bytes a light step": f"{light_size:.0f}",
    }


def run(rounds: int) -> list[str]:
    """Prints the figures, and returns the limits that they miss."""
    misses: list[str] = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, STEADY_HEAP))
        spawn = multiprocessing.get_context("spawn")
        modes = ("plain", *RIVALS)
        processes = {mode: stack.enter_context(ProcessPoolExecutor(1, spawn)) for mode in modes}
        processes[DEBUG] = processes[EMPTY]
        rows = [_measure(processes, case, rounds, misses) for case in CASES]
        for row, cost in zip(rows, opguard_step.costs([(case.shape, case.steps) for case in CASES]), strict=False):
            row["OpGuard"] = cost
    print_table("Llama step with AdamW, over the plain step; the final weights are bit-identical", rows)
    return misses + footprint.run()
