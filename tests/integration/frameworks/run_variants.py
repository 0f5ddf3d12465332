"""Runs an example's jobs in every variant within one launch, since importing a stack takes longer than training.

run_variants.py EXAMPLE FOLDER JOB...   leaves FOLDER/JOB/VARIANT, and the final weights in FOLDER/weights-RANK.json

With UNRECORDED=1 it runs each job only once, plainly.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import firstdiff
from support import ROOT

EXAMPLES = ROOT / "examples" / "stacks"
# Each recorded variant, and the fault that it plants.
VARIANTS = {"clean": "", "again": "", "forward": "forward", "backward": "backward"}


def run_variants(name, folder, *jobs):
    harness, example = map(importlib.import_module, ("harness", name))
    if hasattr(example, "join"):
        example.join()
    # All of these come first: a recording leaves its wrappers in PyTorch.
    weights = {job: {"unrecorded": harness.checksum(getattr(example, job)())} for job in jobs}
    for job in jobs:
        for variant, fault in {} if os.environ.get("UNRECORDED") else VARIANTS.items():
            with mock.patch.dict(os.environ, FAULT=fault), firstdiff.record(Path(folder, job, variant)):
                result = getattr(example, job)()
            weights[job][variant] = harness.checksum(result)
    Path(folder, f"weights-{harness.rank()}.json").write_text(json.dumps(weights))
    harness.leave_group()


if __name__ == "__main__":
    sys.path.append(str(EXAMPLES))
    run_variants(*sys.argv[1:])
