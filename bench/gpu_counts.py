"""What recording asks of a GPU for the large step of gpu.py, counted on the test doubles of CUDA's driver and runtime.

The doubles touch no tensor here, and their calls cost next to nothing, so the times are those of the host's own work.
It needs a CUDA build of PyTorch and no GPU: this Python's, or that of the one that CUDA_PYTHON names.
"""

import contextlib
import ctypes
import functools
import importlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import footprint
import torch
from timing import cpu_seconds, median_ratio, print_table, take_turns
from training import EMPTY, REREAD, measured

import firstdiff
import gpu

TESTS = Path(__file__).resolve().parents[1] / "tests"
MOST_GIGABYTES, MOST_LAUNCHES, MOST_HOST_TIME = 40, 900, 2
STEPS_IN_TURN = 4
WAYS = ("plain", "full", REREAD, "light", EMPTY)


class Counts(ctypes.Structure):
    """tests/gpu/double/double.h has the other side."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in ("launches", "blocks", "waits", "events", "bytes"))


class Worker:
    """One of the processes that have the doubles."""

    step: Callable[[], None]
    recording = contextlib.ExitStack()

    @classmethod
    def start(cls, way: str, run: Path) -> None:
        torch.set_num_threads(1)
        # The first fingerprint has the kernel tested, for which it must really run.
        firstdiff.fingerprint(torch.ones(1).cuda())
        ctypes.CDLL(None).double_only_count()
        # cuDNN has no double, so attention is the flash kernel's.
        torch.backends.cuda.enable_cudnn_sdp(False)
        cls.recording.enter_context(measured(way, run))
        cls.step = gpu.training_step(gpu.LARGE)

    @classmethod
    def take_turn(cls) -> float:
        return cpu_seconds(cls.step, STEPS_IN_TURN)

    @classmethod
    def count_and_finish(cls) -> tuple[int, int, int]:
        """The launches, events and bytes of one step."""
        count = ctypes.CDLL(None).double_count
        count.restype = Counts
        before = count()
        cls.step()
        after = count()
        cls.recording.close()
        return after.launches - before.launches, after.events - before.events, after.bytes - before.bytes


def _turn_of(process: ProcessPoolExecutor) -> float:
    return process.submit(Worker.take_turn).result()


def _measure(rounds: int, folder: Path) -> list[str]:
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {way: stack.enter_context(ProcessPoolExecutor(1, spawn)) for way in WAYS}
        for number, (way, process) in enumerate(processes.items()):
            process.submit(Worker.start, way, folder / str(number)).result()
        times = take_turns({way: functools.partial(_turn_of, process) for way, process in processes.items()}, rounds)
        counts = {way: process.submit(Worker.count_and_finish).result() for way, process in processes.items()}
    costs = {way: median_ratio(times[way], times["plain"]) for way in WAYS}
    rows = [
        {
            "recording": way,
            f"GB read (limit {MOST_GIGABYTES})": f"{size / 1e9:.1f}",
            f"launches (limit {MOST_LAUNCHES})": str(launches),
            "events": str(events),
            "host time": f"{statistics.median(times[way]) * 1e3:.1f} ms",
            f"over plain (limit {MOST_HOST_TIME})": f"{costs[way]:.2f}x",
        }
        for way, (launches, events, size) in counts.items()
    ]
    print_table(f"Llama step of width {gpu.LARGE.width} on the doubles of a GPU, torch {torch.__version__}", rows)
    read = footprint.megabytes_read(folder / str(WAYS.index("full")))
    print_table("GB that the full recording reads", [{name: f"{read[name] / 1e3:.1f}" for name in sorted(read)}])
    figures = (
        ("GB read", counts["full"][2] / 1e9, MOST_GIGABYTES),
        ("launches", counts["full"][0], MOST_LAUNCHES),
        ("times the host's time", costs["full"], MOST_HOST_TIME),
    )
    return [
        f"a GPU's step takes {value:.3g} {unit}; the limit is {most}" for unit, value, most in figures if value > most
    ]


def run(rounds: int) -> list[str]:
    """Prints the figures, and returns the limits that they miss."""
    if python := os.environ.get("CUDA_PYTHON"):
        command = [python, str(Path(__file__).with_name("run.py")), "--only", "gpu", "--rounds", str(rounds)]
        done = subprocess.run(command, env={**os.environ, "CUDA_PYTHON": ""}, check=False)
        return ["the counts on the doubles of a GPU, as above"] if done.returncode else []
    with mock.patch.object(sys, "path", [str(TESTS), str(TESTS / "gpu"), *sys.path]):
        toolkit = importlib.import_module("toolkit")
    if not toolkit.can_use_doubles():
        print("\nThe GPU's counts are left out: set CUDA_PYTHON to a Python with PyTorch for CUDA 13, and hide any GPU")
        return []
    with tempfile.TemporaryDirectory() as folder:
        doubles = {name: str(value) for name, value in toolkit.build_doubles(Path(folder)).items()}
        with mock.patch.dict(os.environ, doubles):
            return _measure(rounds, Path(folder))
