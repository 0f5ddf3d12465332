"""Measures how well `--tolerance auto` tells rounding from a fault, on healthy twins and on gains in opaque kernels."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from accuracy import launcher
from calibration.judge import judge
from calibration.plan import PARTS, Corpus


def run_worker(corpus: Corpus, part: str, ranks: int, *options: str) -> None:
    arguments = map(str, (part, corpus.folder, corpus.seed, corpus.healthy, corpus.faults))
    command = [*launcher(ranks), "-m", "calibration.worker", *arguments, *options]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=Path(__file__).parent, env=environment, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"the {part} part failed:\n{done.stderr}")


def record(corpus: Corpus, part: str) -> None:
    if all(corpus.is_recorded(run) for run in corpus.twins(part)):
        return
    start = time.monotonic()
    if part == "ranks":
        run_worker(corpus, part, 1, "--side", "a")
        run_worker(corpus, part, 2, "--side", "b")
    else:
        run_worker(corpus, part, 1)
    corpus.write_manifest()
    print(f"recorded the {part} part in {time.monotonic() - start:.0f} s", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--healthy", type=int, default=600, help="healthy pairs in all parts together (default: 600)")
    parser.add_argument("--faults", type=int, default=360, help="faulty pairs in all parts together (default: 360)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", choices=PARTS, action="append", help="take only this part")
    parser.add_argument("--skip", choices=PARTS, action="append", default=[], help="leave this part out")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs in DIR, and reuse those that are there")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--record-only", action="store_true")
    only.add_argument("--judge-only", action="store_true", help="judge the pairs that DIR/pairs.json lists")
    only.add_argument("--check-twins", action="store_true", help="check in float64 that twins are the same mathematics")
    options = parser.parse_args()
    if (options.record_only or options.judge_only) and not options.keep:
        parser.error("--record-only and --judge-only need --keep")
    parts = [part for part in options.part or PARTS if part not in options.skip]
    folder = options.keep.resolve() if options.keep else Path(tempfile.mkdtemp(prefix="firstdiff-rounding-"))
    corpus = Corpus(folder, options.seed, options.healthy, options.faults)
    has_passed = True
    if options.check_twins:
        # Most of transformers' models compute some ops in float32, whatever their own dtype.
        for part in (part for part in parts if part != "unseen"):
            run_worker(corpus, part, 2 if part == "ranks" else 1, "--check")
    else:
        if not options.judge_only:
            folder.mkdir(parents=True, exist_ok=True)
            for part in parts:
                record(corpus, part)
            corpus.write_manifest()
        if not options.record_only:
            pairs = json.loads((folder / "pairs.json").read_text())
            has_passed = judge([pair for pair in pairs if pair["part"] in parts])
    if has_passed and not options.keep:
        shutil.rmtree(folder)
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
