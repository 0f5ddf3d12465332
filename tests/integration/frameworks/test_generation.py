"""`generate` with a cache against `generate` without one: other ops on other shapes, for the same logits."""

import firstdiff


def test_the_report_says_that_a_cache_only_rounds_otherwise(runs_of):
    runs = runs_of("cached") / "clean", runs_of("uncached") / "clean"
    report = firstdiff.diff(*runs)
    assert report.verdict == "diverged"
    assert any(warning.endswith("add --tolerance auto.") for warning in report.warnings)
    assert firstdiff.diff(*runs, tolerance="auto").verdict == "identical"


def test_a_fault_is_not_taken_for_rounding(runs_of):
    runs = runs_of("cached") / "clean", runs_of("uncached") / "forward"
    assert not any("no more than rounding" in warning for warning in firstdiff.diff(*runs).warnings)
    assert firstdiff.diff(*runs, tolerance=1e-5).verdict == "diverged"


def test_what_a_cache_rightly_changes_is_not_blamed_for_a_fault(runs_of):
    runs = runs_of("cached") / "clean", runs_of("uncached") / "forward"
    (finding,) = firstdiff.diff(*runs, boundaries=True).findings
    assert (finding.cause, finding.confidence) == ("argument", "high")
    assert firstdiff.diff(runs[0], runs_of("uncached") / "clean", boundaries=True).verdict == "identical"
