"""A quick slice of the benchmark of generated programs, which fails on a wrong verdict or a confident wrong cause."""

import re
import shutil
import sys
from pathlib import Path

from support import ROOT, jobs


def test_generated_pairs_get_the_verdict_of_their_tensors():
    done = jobs.run(sys.executable, ROOT / "bench" / "verdicts.py", "--pairs", 60)
    assert done.returncode == 0, done.stdout + done.stderr
    totals = {name: int(count) for name, count in re.findall(r"^([a-z ]+?)  .* (\d+)$", done.stdout, re.MULTILINE)}
    # One pair ends no step and is longer on one side, and so is inconclusive.
    assert (totals["right verdict"], totals["inconclusive"]) == (59, 1)
    assert 30 <= totals["results differ"] <= 40
    assert totals["right cause first"] >= 0.9 * totals["results differ"]


def test_an_average_that_a_restart_has_replaced_is_still_compared():
    done = jobs.run(sys.executable, ROOT / "bench" / "verdicts.py", "--show", 300185)
    shutil.rmtree(Path(re.search(r"runs are in (.+)", done.stdout)[1]).parent)
    assert (done.returncode, "but the final stem.weight" in done.stdout) == (0, True), done.stdout


def test_pairs_that_once_got_a_wrong_cause():
    """Wrappers with other values, data from Python in one run, a restart after a skipped update, and autocast."""
    seeds = 200375, 200525, 200804, 2065, 501005, 501122
    done = jobs.run(sys.executable, ROOT / "bench" / "verdicts.py", "--show", *seeds)
    for folder in {Path(path).parent for path in re.findall(r"runs are in (.+)", done.stdout)}:
        shutil.rmtree(folder)
    assert re.search(r"^right cause first .* 6\nextra findings .* 0$", done.stdout, re.MULTILINE), done.stdout
