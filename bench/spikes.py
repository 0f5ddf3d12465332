"""Counts the spikes that are flagged in healthy jobs and in faulty ones. See docs/reference/benchmarks.md."""

import argparse
import collections
import sys
import tempfile
from pathlib import Path

import torch
from spike_jobs import FAULTS, JOBS, train

import firstdiff

HEALTHY_STEPS = 1000
STEPS_AFTER_FAULT = 10


def run_of(folder: Path, name: str, seed: int, fault: str | None = None, fault_step: int = -1) -> Path:
    run = folder / f"{name}-{fault or 'healthy'}-{seed}".replace(",", "").replace(" ", "_")
    if not run.exists():
        torch.manual_seed(seed)
        with firstdiff.record(run, level=JOBS[name].level):
            train(JOBS[name], fault_step + STEPS_AFTER_FAULT if fault else HEALTHY_STEPS, fault, fault_step)
    return run


def measure(folder: Path, seeds: list[int]) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for seed in seeds:
        for name, job in JOBS.items():
            report = firstdiff.spikes(run_of(folder, name, seed))
            counts.update(healthy=1, alarms=report.verdict != "identical")
            for finding in report.findings:
                print(f"false alarm: {name}, seed {seed}: {finding.summary}")
            for fault in job.faults:
                step = 150 + 17 * (seed % 5)
                findings = firstdiff.spikes(run_of(folder, name, seed, fault, step)).findings
                found = [(finding.step, finding.raw.get("spike", {}).get("source")) for finding in findings]
                is_placed = found == [(step, FAULTS[fault])]
                is_wrong = not is_placed and found not in ([], [(step, None)])
                counts.update(faults=1, flagged=bool(found), placed=is_placed, misplaced=is_wrong)
                if not is_placed:
                    print(f"{'misplaced' if is_wrong else 'missed'}: {name}, {fault} at {step}, seed {seed}: {found}")
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="one set of jobs for each (default: 0)")
    parser.add_argument("--keep", type=Path, help="keep the runs in this folder, and use those that are there")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="firstdiff-spikes-") as scratch:
        counts = measure(options.keep or Path(scratch), options.seeds)
    print(f"healthy runs of {HEALTHY_STEPS:,} steps: {counts['healthy']}, with a false alarm: {counts['alarms']}")
    print(f"faults: {counts['faults']}, flagged: {counts['flagged']}, at the right step and source: {counts['placed']}")
    print(f"at a wrong step or source: {counts['misplaced']}")
    return int(counts["alarms"] + counts["misplaced"] > 0)


if __name__ == "__main__":
    sys.exit(main())
