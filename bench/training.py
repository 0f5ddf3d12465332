"""A training step that is recorded at each level, against a plain one and one under PyTorch's DebugMode.

Each runs in a process of its own, so that the plain step is free of firstdiff's wrappers and of the others' heaps.
"""

import contextlib
import functools
import hashlib
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import footprint
import torch
from llama import Shape, Training
from timing import cpu_seconds, median_ratio, print_table, take_turns

from firstdiff._library import PACKAGE
from firstdiff._record import bindings


class Case(NamedTuple):
    shape: Shape
    steps: int  # to a turn
    limit: float  # of recording every op
    rivals: tuple[str, ...] = tuple(footprint.WAYS)


EMPTY, DEBUG = "empty callback", "DebugMode"
CASES = (
    Case(
        Shape(width=32, hidden=88, heads=4, layers=4, vocabulary=256, batch=2, tokens=32),
        8,
        1.5,
        (*footprint.WAYS, EMPTY),
    ),
    Case(Shape(width=256, hidden=688, heads=4, layers=4, vocabulary=2048, batch=4, tokens=128), 1, 1.15),
    Case(Shape(width=768, hidden=2048, heads=12, layers=4, vocabulary=2048, batch=2, tokens=128), 1, 1.15),
)
LIGHT_LIMIT = 1.02
MOST_BYTES_AN_OP = 128
# It is slow, and so far off that a few turns place it.
DEBUG_ROUNDS = 2
# By default glibc gives memory back at moments that differ by process, and the page faults swamp a few percent.
STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
Processes = dict[str, ProcessPoolExecutor]


class Worker:
    """What one of the processes is in the middle of."""

    training: Training
    mode: str
    recording = contextlib.ExitStack()

    @classmethod
    def start(cls, mode: str, shape: Shape, run: Path) -> None:
        torch.set_num_threads(1)
        cls.recording.enter_context(footprint.recording(mode, run))
        if mode == EMPTY:
            # With no recording open, the hook's callbacks are given inputs and outputs, and return at once.
            bindings.load().listen(True, False)
            cls.recording.callback(bindings.load().listen, False, False)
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


def _megabytes_read(run: Path) -> float:
    """By the fingerprints of one step."""
    command = [str(PACKAGE / "bin" / "firstdiff"), "show", "--json", "--all", "--step", "1", str(run)]
    ops = json.loads(subprocess.check_output(command))["ops"]
    read = [tensor for op in ops for tensor in op["inputs"] + op["outputs"] if tensor["digest"]]
    return float(sum(math.prod(tensor["shape"]) * getattr(torch, tensor["dtype"]).itemsize for tensor in read) / 1e6)


def _size_of(run: Path) -> int:
    return sum(path.stat().st_size for path in run.glob("process-*.fdt"))


def _measure(processes: Processes, case: Case, rounds: int, misses: list[str]) -> dict[str, str]:
    steps, width = (rounds + 1) * case.steps, case.shape.width
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seconds, costs = _against_plain(processes, case.rivals, case, rounds, folder)
        ops = _count_ops(folder / "full", steps)
        size, light_size = _size_of(folder / "full") / ops, _size_of(folder / "light") / steps
        read = [_megabytes_read(folder / mode) for mode in ("full", "light")]
        costs |= _against_plain(processes, [DEBUG], case, min(rounds, DEBUG_ROUNDS), folder)[1]
    for mode in footprint.WAYS:
        limit = LIGHT_LIMIT if mode == "light" else case.limit
        if costs[mode] > limit:
            misses.append(f"recording ({mode}) at width {width} costs {costs[mode]:.3f}x; the limit is {limit}x")
    if size > MOST_BYTES_AN_OP:
        misses.append(f"an op takes {size:.1f} bytes at width {width}; the limit is {MOST_BYTES_AN_OP}")
    return {
        "width": str(width),
        "plain step": f"{seconds * 1e3:.1f} ms",
        **{mode: f"{costs[mode]:.3f}x" if mode in costs else "" for mode in (*footprint.WAYS, EMPTY)},
        DEBUG: f"{costs[DEBUG]:.1f}x",
        "limits": f"{case.limit}x, {LIGHT_LIMIT}x",
        "ops a step": str(ops // steps),
        f"bytes an op (limit {MOST_BYTES_AN_OP})": f"{size:.0f}",
        "MB read: full, light": f"{read[0]:.0f}, {read[1]:.0f}",
        "bytes a light step": f"{light_size:.0f}",
    }


def run(rounds: int) -> list[str]:
    """Prints the figures, and returns the limits that they miss."""
    misses: list[str] = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, STEADY_HEAP))
        spawn = multiprocessing.get_context("spawn")
        modes = ("plain", *footprint.WAYS, EMPTY)
        processes = {mode: stack.enter_context(ProcessPoolExecutor(1, spawn)) for mode in modes}
        processes[DEBUG] = processes[EMPTY]
        rows = [_measure(processes, case, rounds, misses) for case in CASES]
    print_table("Llama step with AdamW, over the plain step; the final weights are bit-identical", rows)
    return misses + footprint.run()
