"""Compares pairs of generated training programs, and counts the wrong answers. See docs/reference/benchmarks.md."""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from programs.pairs import generate
from programs.trials import Outcome, try_pair

FAILURES = ("wrong verdict", "wrong cause at high confidence")


def _counts(outcome: Outcome) -> dict[str, bool]:
    differs, verdict = outcome.difference is not None, outcome.report.verdict
    return {
        "pairs": True,
        "results differ": differs,
        "right verdict": verdict == ("diverged" if differs else "identical"),
        "inconclusive": verdict == "inconclusive",
        "wrong verdict": outcome.has_wrong_verdict,
        "right cause first": outcome.is_right[:1] == [True],
        "extra findings": len(outcome.is_right) > 1,
        "wrong cause at high confidence": outcome.has_confident_wrong_cause,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=1200, help="how many seeds to try (default: 1200)")
    parser.add_argument("--seed", type=int, default=0, help="the first pair's seed; the others follow (default: 0)")
    parser.add_argument("--show", type=int, nargs="+", metavar="SEED", help="print these pairs' reports and keep them")
    options = parser.parse_args()
    torch.set_num_threads(1)
    root = Path(tempfile.mkdtemp(prefix="firstdiff-verdicts-"))
    columns = {title: Counter[str]() for title in ("refactor", "fault", "both", "all")}
    for seed in options.show or range(options.seed, options.seed + options.pairs):
        pair, folder = generate(seed), root / str(seed)
        outcome = try_pair(pair, folder)
        counts = _counts(outcome)
        for title in ("all", "both" if pair.fault and pair.refactors else "fault" if pair.fault else "refactor"):
            columns[title].update(counts)
        failures = [name for name in FAILURES if counts[name]]
        if failures or options.show:
            print(f"seed {seed}: {', '.join(failures) or 'no failure'}; programs and runs are in {folder}")
            print(f"  fault: {pair.fault}; refactors: {pair.refactors}; first result to differ: {outcome.difference}")
        else:
            shutil.rmtree(folder)
        if options.show:
            print(outcome.report, end="\n\n")
    print(f"{'':32}" + "".join(f"{title:>10}" for title in columns))
    for name in columns["all"]:
        print(f"{name:32}" + "".join(f"{column[name]:10}" for column in columns.values()))
    if not any(root.iterdir()):
        root.rmdir()
    return int(any(columns["all"][name] for name in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
