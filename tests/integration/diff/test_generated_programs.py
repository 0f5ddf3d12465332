"""A quick slice of the benchmark of generated programs, which fails on a wrong verdict or a confident wrong cause."""

import re
import sys

from support import ROOT, jobs


def test_generated_pairs_get_the_verdict_of_their_tensors():
    done = jobs.run(sys.executable, ROOT / "bench" / "verdicts.py", "--pairs", 60)
    assert done.returncode == 0, done.stdout + done.stderr
    totals = {name: int(count) for name, count in re.findall(r"^([a-z ]+?)  .* (\d+)$", done.stdout, re.MULTILINE)}
    # One pair ends no step and is longer on one side, and so is inconclusive.
    assert (totals["right verdict"], totals["inconclusive"]) == (59, 1)
    assert 30 <= totals["results differ"] <= 40
    assert totals["right cause first"] >= 0.9 * totals["results differ"]
