"""The single-process bugs of examples/causes.py give the causes that docs/reference/causes.md shows."""

import runpy

import pytest

import firstdiff
from support import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "causes.py"))


@pytest.mark.parametrize("bug", sorted(set(EXAMPLE["BUGS"]) - {"race", "collective"}))
def test_the_planted_bug_is_named(recorded, bug):
    report = firstdiff.diff(recorded(EXAMPLE["train"], bug, None), recorded(EXAMPLE["train"], bug, bug))
    assert [finding.cause for finding in report.findings] == [bug], str(report)
