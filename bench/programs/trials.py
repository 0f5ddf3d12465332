"""Runs a pair of programs, once for the truth and once recorded, and holds the report against the truth."""

import contextlib
import gc
import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import firstdiff

from .pairs import FAULTS, Pair, Program
from .truth import Truth, first_difference


@dataclass
class Outcome:
    difference: tuple[int, str] | None  # the first result that truly differs
    report: firstdiff.Report
    is_right: list[bool]  # for each finding

    @property
    def has_wrong_verdict(self) -> bool:
        return self.report.verdict == ("identical" if self.difference else "diverged")

    @property
    def has_confident_wrong_cause(self) -> bool:
        findings = zip(self.report.findings, self.is_right, strict=True)
        return any(finding.confidence == "high" and not is_right for finding, is_right in findings)


def _load(text: str, file: Path | str, truth: Truth | None = None) -> dict[str, Any]:
    names = {"__name__": "train", "truth": truth}
    exec(compile(text, file, "exec"), names)
    return names


def _printed(function: Callable[[Path], None], folder: Path) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        function(folder)
    return output.getvalue()


def _run(program: Program, folder: Path) -> tuple[Truth, int]:
    """Leaves train.py and its trace in the folder. Returns the truth, and the step at which the trace starts."""
    folder.mkdir(parents=True)
    truth = Truth()
    if "resumed" in program.flags:
        _printed(_load(program.sound_text.replace("#> ", ""), "<truth>", truth)["before_recording"], folder)
        truth.results.clear()
    first_step = truth.step
    expected = _printed(_load(program.text.replace("#> ", ""), "<truth>", truth)["main"], folder)
    text = re.sub(r" *#> .*\n", "", program.text)
    (folder / "train.py").write_text(text)
    # A recording starts with a search of the heap for modules, which would take most of the time.
    gc.collect()
    gc.freeze()
    main = _load(text, folder / "train.py")["main"]
    with firstdiff.record(folder / "run"):
        printed = _printed(main, folder)
    if printed != expected:
        raise AssertionError(f"recording changed what {folder / 'train.py'} prints")
    return truth, first_step


def _is_right(finding: firstdiff.Finding, pair: Pair) -> bool:
    if pair.fault is None:
        return False
    fault, changed = FAULTS[pair.fault], pair.faulty_lines()
    frames = [frame for place in (finding.a, finding.b) if place for frame in place.stack + place.forward_stack]
    lines = [frame.source.strip() for frame in frames if frame.file.endswith("/train.py")]
    is_placed = any(line in changed or re.search(fault.shows_at, line) for line in lines)
    return is_placed and finding.cause in fault.causes.split()


def try_pair(pair: Pair, folder: Path) -> Outcome:
    (a, first_step), (b, _) = (_run(program, folder / side) for side, program in zip("ab", pair.programs, strict=True))
    difference = first_difference(a, b)
    if difference and not pair.fault:
        raise AssertionError(f"the refactors in {folder} are not harmless: {difference} differs")
    report = firstdiff.diff(folder / "a" / "run", folder / "b" / "run")
    is_right = [difference is not None and _is_right(finding, pair) for finding in report.findings]
    # An origin cannot come after its effect.
    if difference and is_right and pair.design["arrangement"] != "by hand, unmarked":
        is_right[0] &= first_step + (report.findings[0].step or 0) <= difference[0]
    return Outcome(difference, report, is_right)
