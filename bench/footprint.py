"""The memory that a long recording adds to a job whose shapes change in every step."""

import collections
import contextlib
import json
import math
import multiprocessing
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from timing import print_table
from torch import nn

import firstdiff
from firstdiff._library import PACKAGE

WAYS: dict[str, dict[str, Any]] = {"full": {}, "last 4": {"last": 4}, "light": {"level": "light"}}
STEPS = (2_000, 10_000)
MOST_MEGABYTES = 100
MOST_GROWTH = 2


def recording(way: str, run: Path) -> contextlib.AbstractContextManager[None]:
    return firstdiff.record(run, **WAYS[way]) if way in WAYS else contextlib.nullcontext()


def megabytes_read(run: Path) -> dict[str, float]:
    """By the fingerprints of step 1, and what each was taken for. Those that were reused are left out."""
    command = [str(PACKAGE / "bin" / "firstdiff"), "show", "--json", "--all", "--step", "1", str(run)]
    read: dict[str, float] = collections.defaultdict(float)
    for op in json.loads(subprocess.check_output(command))["ops"]:
        for side in ("outputs", "inputs"):
            purpose = "marks" if op["kind"] == "mark" else "outputs" if side == "outputs" else f"{op['phase']} inputs"
            for tensor in (tensor for tensor in op[side] if tensor["digest"] and not tensor.get("reused")):
                read[purpose] += math.prod(tensor["shape"]) * getattr(torch, tensor["dtype"]).itemsize / 1e6
    return read


def _peak_megabytes() -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def _train(way: str) -> list[float]:
    """The peak of resident memory after each number of STEPS."""
    torch.set_num_threads(1)
    peaks = []
    with tempfile.TemporaryDirectory() as folder, recording(way, Path(folder)):
        model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        for step in range(STEPS[-1]):
            # No pair of sizes comes twice, and the largest come as often at the start as at the end.
            model(torch.randn(1 + step % 101, 1 + step % 103, 2)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step + 1 in STEPS:
                peaks.append(_peak_megabytes())
    return peaks


def _in_a_new_process(way: str) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_train, way).result()


def run() -> list[str]:
    """Prints the figures, and returns the limits that they miss."""
    rows, misses = [], []
    plain = _in_a_new_process("plain")
    for way in WAYS:
        early, late = (peak - base for peak, base in zip(_in_a_new_process(way), plain, strict=True))
        rows.append({"recording": way, f"{STEPS[0]:,} steps": f"{early:.1f}", f"{STEPS[1]:,} steps": f"{late:.1f}"})
        if late > MOST_MEGABYTES or late - early > MOST_GROWTH:
            misses.append(f"recording ({way}) adds {early:.1f} MB and then {late:.1f} MB")
    print_table(f"Extra peak memory in MB; the limits are {MOST_MEGABYTES}, and a growth of {MOST_GROWTH}", rows)
    return misses
