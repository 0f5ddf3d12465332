"""A quick slice of the fault-injection benchmark, which fails on any misplaced fault of so few."""

import sys

import pytest

from support import ROOT, jobs


@pytest.mark.stacks
def test_planted_faults_are_placed_exactly():
    benchmark = ROOT / "bench" / "accuracy.py"
    done = jobs.run(sys.executable, benchmark, "--faults", 12, "--pairs", 2)
    assert done.returncode == 0, done.stdout + done.stderr
    faults, reached, placed = map(int, next(row for row in done.stdout.splitlines() if row[:4] == "all ").split()[1:])
    assert faults == 36
    assert placed == reached >= 24
