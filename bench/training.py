"""A training step that is recorded, against a plain one and one under PyTorch's DebugMode.

Each runs in a process of its own, so that the plain step is free of firstdiff's wrappers and of the others' heaps.
"""

import contextlib
import functools
import hashlib
import json
import multiprocessing
import statistics
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from llama import Shape, Training
from timing import cpu_seconds, median_ratio, print_table, take_turns

import firstdiff
from firstdiff._library import PACKAGE

# Each with its steps to a turn, and the most that recording may cost.
SHAPES = (
    (Shape(width=32, hidden=88, heads=4, layers=4, vocabulary=256, batch=2, tokens=32), 20, None),
    (Shape(width=256, hidden=688, heads=4, layers=4, vocabulary=2048, batch=4, tokens=128), 1, 1.35),
    (Shape(width=768, hidden=2048, heads=12, layers=4, vocabulary=2048, batch=2, tokens=128), 1, 1.35),
)
MODES = ("plain", "recorded", "debug")
Processes = dict[str, ProcessPoolExecutor]


class Worker:
    """What one of the three processes is in the middle of."""

    training: Training
    mode: str
    recording = contextlib.ExitStack()

    @classmethod
    def start(cls, mode: str, shape: Shape, run: Path) -> None:
        torch.set_num_threads(1)
        if mode == "recorded":
            cls.recording.enter_context(firstdiff.record(run))
        cls.mode, cls.training = mode, Training(shape)

    @classmethod
    def step_in_debug_mode(cls) -> None:
        from torch.utils._debug_mode import DebugMode

        with DebugMode(), DebugMode.log_tensor_hashes(hash_fn="hash_tensor", hash_inputs=True):
            cls.training.step()

    @classmethod
    def take_turn(cls, steps: int) -> float:
        return cpu_seconds(cls.step_in_debug_mode if cls.mode == "debug" else cls.training.step, steps)

    @classmethod
    def finish(cls) -> str:
        """Returns a hash of the weights."""
        cls.recording.close()
        weights = torch.nn.utils.parameters_to_vector(cls.training.model.parameters())
        return hashlib.sha256(weights.detach().numpy().tobytes()).hexdigest()


def _turn_of(process: ProcessPoolExecutor, steps: int) -> float:
    return process.submit(Worker.take_turn, steps).result()


def _against_plain(
    processes: Processes, rival: str, shape: Shape, steps: int, rounds: int, run: Path
) -> tuple[float, float]:
    """The seconds of a plain step, and the rival's ratio to it."""
    pair = {mode: processes[mode] for mode in ("plain", rival)}
    for mode, process in pair.items():
        process.submit(Worker.start, mode, shape, run).result()
    times = take_turns({mode: functools.partial(_turn_of, process, steps) for mode, process in pair.items()}, rounds)
    if len({process.submit(Worker.finish).result() for process in pair.values()}) != 1:
        raise SystemExit(f"at width {shape.width}, the {rival} steps end with other weights than the plain ones")
    return statistics.median(times["plain"]), median_ratio(times[rival], times["plain"])


def _count_ops(run: Path, steps: int) -> int:
    """As `firstdiff diff` counts them, which also shows that the trace is whole."""
    command = [str(PACKAGE / "bin" / "firstdiff"), "diff", "--json", str(run), str(run)]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    if report["compared"]["steps"] < steps:
        raise SystemExit(f"the trace holds {report['compared']['steps']} steps of {steps}")
    return int(report["compared"]["ops"])


def _measure(processes: Processes, shape: Shape, steps: int, rounds: int) -> tuple[float, dict[str, str]]:
    all_steps = (rounds + 1) * steps
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder)
        seconds, cost = _against_plain(processes, "recorded", shape, steps, rounds, run)
        ops = _count_ops(run, all_steps)
        size = sum(path.stat().st_size for path in run.glob("process-*.fdt"))
        # It is slow, and so far off that a few turns place it.
        _, debug_cost = _against_plain(processes, "debug", shape, -(-steps // 5), -(-rounds // 5), run)
    return cost, {
        "width": str(shape.width),
        "plain step": f"{seconds * 1e3:.1f} ms",
        "recorded / plain": f"{cost:.2f}x",
        "DebugMode / plain": f"{debug_cost:.1f}x",
        "ops a step": str(ops // all_steps),
        "bytes an op": f"{size / ops:.0f}",
    }


def run(rounds: int) -> list[str]:
    """Prints the figures, and returns the limits that they miss."""
    rows, misses = [], []
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {mode: stack.enter_context(ProcessPoolExecutor(1, spawn)) for mode in MODES}
        for shape, steps, limit in SHAPES:
            cost, row = _measure(processes, shape, steps, rounds)
            rows.append(row)
            if limit and cost > limit:
                misses.append(f"recording at width {shape.width} costs {cost:.2f}x; the limit is {limit}x")
    print_table("Llama step with AdamW; the final weights are bit-identical to the plain ones", rows)
    return misses
