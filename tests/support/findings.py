"""Checks a report against comments in the job's source, such as `# finds: argument at step 2`."""

import inspect
import re


def expected_findings(code):
    lines, first = inspect.getsourcelines(code)
    marks = [(first + i, found) for i, line in enumerate(lines) for found in re.findall(r"(\w+) at step (\d+)", line)]
    return sorted((int(step), cause, line) for line, (cause, step) in marks)


def check_findings(report, code):
    """`report` is the JSON report. A finding is at a line if either run's stack passes through it."""
    expected, file = expected_findings(code), inspect.getsourcefile(code)
    found = sorted(report["findings"], key=lambda finding: (finding["step"], finding["cause"]))
    summaries = [finding["summary"] for finding in found] + report["warnings"]
    assert [(f["step"], f["cause"]) for f in found] == [(step, cause) for step, cause, _ in expected], summaries
    assert report["verdict"] == ("diverged" if expected else "identical"), summaries
    for finding, (_, _, line) in zip(found, expected, strict=True):
        frames = [f for side in "ab" if finding[side] for f in finding[side]["stack"] + finding[side]["forward_stack"]]
        assert line in {frame["line"] for frame in frames if frame["file"] == file}, summaries
