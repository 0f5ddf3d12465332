"""Runs the trials of one setup, on one rank or under torchrun. Rank 0 prints a line of JSON for each."""

import argparse
import json
import os
import random
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from groups import leave_group
from torch.distributed.device_mesh import init_device_mesh

import firstdiff

from . import job
from .injector import CAUSES, Fault, Injector
from .judge import mistake

MODEL_SEEDS = 4


@dataclass
class Run:
    folder: Path
    taps: list[Any]  # for each rank: its hash of training state, its truth and its chances

    @property
    def states(self) -> list[str]:
        return [state for state, _, _ in self.taps]


class Trials:
    def __init__(self, setup: str, folder: Path) -> None:
        self.setup, self.folder = setup, folder
        self.ranks = int(os.environ.get("WORLD_SIZE", 1))
        self.rank = int(os.environ.get("RANK", 0))
        self.mesh = None if setup == "single" else init_device_mesh("cpu", (self.ranks,))
        self.count = 0
        self.clean: dict[tuple[int, bool], Run] = {}

    def record(self, seed: int, is_noisy: bool, fault: Fault | None = None) -> Run:
        self.count += 1
        folder = self.folder / str(self.count)
        tap = Injector(fault if fault and fault.rank == self.rank else None)
        with firstdiff.record(folder):
            state = job.train(tap, self.setup, seed, is_noisy, self.mesh)
        taps = [(state, tap.truth, tap.chances)] * self.ranks
        if self.mesh is not None:
            dist.all_gather_object(taps, taps[0])
        return Run(folder, taps)

    def reference(self, seed: int, is_noisy: bool) -> Run:
        if (seed, is_noisy) not in self.clean:
            self.clean[seed, is_noisy] = self.record(seed, is_noisy)
        return self.clean[seed, is_noisy]

    def judge(self, a: Run, b: Run, fault: Fault | None) -> None:
        if self.rank:
            return
        report = firstdiff.diff(a.folder, b.folder)
        has_reached = a.states != b.states
        if fault is not None and has_reached:
            wrong = mistake(report.raw, b.folder, fault, b.taps[fault.rank][1])
        else:
            wrong = None if report.verdict == "identical" and not has_reached else str(report)
        kind = fault.kind if fault else None
        wrong = wrong and f"{a.folder} against {b.folder}, {fault}: {wrong}"
        print(json.dumps({"kind": kind, "reached": has_reached, "mistake": wrong}), flush=True)
        if not wrong:
            shutil.rmtree(b.folder)

    def try_fault(self, kind: str, chance: random.Random) -> None:
        seed, is_noisy = chance.randrange(MODEL_SEEDS), chance.random() < 0.5
        step, rank = chance.randrange(job.STEPS), chance.randrange(self.ranks)
        chances = self.reference(seed, is_noisy).taps[rank][2][kind, step]
        fault = Fault(kind, step, rank, chance.randrange(chances), chance.getrandbits(32))
        self.judge(self.reference(seed, not is_noisy), self.record(seed, is_noisy, fault), fault)

    def try_no_fault(self, seed: int) -> None:
        is_noisy = seed % 4 < 2
        self.judge(self.record(seed, is_noisy), self.record(seed, not is_noisy), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setup")
    parser.add_argument("folder", type=Path)
    for name in ("faults", "pairs", "seed"):
        parser.add_argument(name, type=int)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.setup != "single":
        dist.init_process_group("gloo")
    trials = Trials(options.setup, options.folder)
    chance = random.Random(f"{options.setup} {options.seed}")
    for number in range(options.faults):
        trials.try_fault(list(CAUSES)[number % len(CAUSES)], chance)
    for _ in range(options.pairs):
        trials.try_no_fault(chance.randrange(1 << 20))
    leave_group()


if __name__ == "__main__":
    main()
