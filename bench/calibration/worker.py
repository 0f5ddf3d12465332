"""Records the runs of one part that a corpus lacks, in one process or under torchrun, or checks the part's twins."""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from groups import leave_group

import firstdiff

from . import kernel, training
from .plan import TWINS, Corpus, Gain, Job, Run

RANK = int(os.environ.get("RANK", 0))
FLOAT64_TOLERANCE = 1e-11


def _barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def record(run: Run, corpus: Path) -> None:
    if RANK == 0:
        shutil.rmtree(run.folder(corpus), ignore_errors=True)  # what an interrupted recording left
    _barrier()
    data = training.batches(run.job)
    with firstdiff.record(run.folder(corpus)):
        _, names = training.train(run, data)
    has_changed_values = torch.tensor(int(kernel.state.has_changed_values and kernel.state.reaches_loss))
    if dist.is_initialized():
        dist.all_reduce(has_changed_values)
    if RANK == 0:
        run.outcome(corpus).write_text(json.dumps({"modules": names, "reached": bool(has_changed_values)}))


def record_part(corpus: Corpus, part: str, side: str | None) -> None:
    twins = corpus.twins(part)
    runs = [run for twin in twins for name, run in (("a", twin.reference), ("b", twin)) if side in (None, name)]
    missing = [run for run in dict.fromkeys(runs) if not run.outcome(corpus.folder).exists()]
    for number, run in enumerate(missing):
        record(run, corpus.folder)
        if RANK == 0 and number % 25 == 24:
            corpus.write_manifest()


def _final_loss(run: Run) -> float:
    data = training.batches(run.job)
    model, _ = training.train(run, data)
    with torch.no_grad():
        return float(training.loss_of(run, model.eval(), *data[0]))


def check_part(part: str, seed: int) -> bool:
    """Whether each twin is its reference's mathematics: in float64, both must train to the same loss.

    SGD shows a gradient's scale, which Adam would hide, and a loss in evaluation mode shows the buffers.
    """
    is_same = True
    for architecture, twins in TWINS[part].items():
        job = Job(architecture, "float64", "sgd", 1 if part == "pretrained" else 3, seed, seed)
        expected = _final_loss(Run(job))
        for twin in twins:
            error = abs(_final_loss(Run(job, twin, Gain(0.3))) / expected - 1)
            is_same &= error < FLOAT64_TOLERANCE
            if RANK == 0:
                print(f"{architecture:16}{twin:18}{error:.1e}", flush=True)
    return is_same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=TWINS)
    parser.add_argument("folder", type=Path)
    for name in ("seed", "healthy", "faults"):
        parser.add_argument(name, type=int)
    parser.add_argument("--side", choices=("a", "b"))
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    is_sound = True
    if options.check:
        is_sound = check_part(options.part, options.seed)
    else:
        record_part(Corpus(options.folder, options.seed, options.healthy, options.faults), options.part, options.side)
    leave_group()
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
