"""Prints what firstdiff costs, as ratios of CPU time on one thread. docs/reference/benchmarks.md has the method."""

import argparse
import os
import sys

import analysis
import fingerprinting
import first_use
import gpu_counts
import replicas
import rollouts
import torch
import training

BENCHMARKS = {
    "fingerprint": fingerprinting.run,
    "training": training.run,
    "gpu": gpu_counts.run,
    "first-use": first_use.run,
    "analysis": analysis.run,
    "replicas": replicas.run,
    "rollouts": rollouts.run,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BENCHMARKS, help="run one benchmark")
    parser.add_argument("--rounds", type=int, default=25, help="timed turns for each rival (default: 25)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    torch.set_num_threads(1)
    # The rivals' processes inherit this, and so take their turns on the same core.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(f"torch {torch.__version__}, one thread, CPU time, medians of {options.rounds} rounds")
    misses = [miss for name, run in BENCHMARKS.items() if options.only in (None, name) for miss in run(options.rounds)]
    for miss in misses:
        print(f"missed: {miss}", file=sys.stderr)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
