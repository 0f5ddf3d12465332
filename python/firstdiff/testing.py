"""Assertions for a project's own tests. They raise AssertionError, and so need no particular test runner."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import random
import shlex
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from ._record.api import record
from ._report import Error, Report, diff

__all__ = ["assert_trains_identically", "store_trace"]

_Training = Callable[[], object]
_Folder = str | os.PathLike[str]
_Result = TypeVar("_Result")

_UPDATE = "FIRSTDIFF_UPDATE"
_RUN_ENTRIES = ("launch-*.fdt", "process-*.fdt", "problem-*.txt", "sources")
# `diff` calls runs identical over the steps that both have, and says so in this warning.
_UNEQUAL_LENGTHS = "only the steps that both have"


def _once(work: Callable[[], _Result]) -> _Result:
    """In a distributed job rank 0 does it, when all have got here, and all get its result or its error."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return work()
    dist.barrier()
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [work()]
        except Exception as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return cast(_Result, outcome[0])


@contextlib.contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    import torch

    with contextlib.ExitStack() as restore:
        if seed is not None:
            restore.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
            torch.manual_seed(seed)
            restore.callback(random.setstate, random.getstate())
            random.seed(seed)
            if numpy := sys.modules.get("numpy"):
                restore.callback(numpy.random.set_state, numpy.random.get_state())
                numpy.random.seed(seed)
        yield


def _as_runs(sides: Iterable[_Training | _Folder], work: Path, seed: int | None) -> list[_Folder]:
    runs: list[_Folder] = []
    for name, side in zip("ab", sides, strict=True):
        if callable(side):
            with _seeded(seed), record(work / name):
                side()
        runs.append(work / name if callable(side) else side)
    return runs


def _objection(report: Report, offset: int) -> str:
    if report.verdict != "identical":
        return "do not train identically" if report.verdict == "diverged" else "could not be compared in full"
    has_other_length = not offset and any(_UNEQUAL_LENGTHS in warning for warning in report.warnings)
    return "train for different numbers of steps" if has_other_length else ""


def _compare(
    sides: list[_Training | _Folder],
    seed: int | None,
    options: dict[str, Any],
    subject: str,
    advice: str = "",
    store_as: Path | None = None,
) -> Report:
    """The runs are kept only if they fail the comparison."""
    __tracebackhide__ = True
    work = Path(_once(lambda: tempfile.mkdtemp(prefix="firstdiff-")))
    try:
        runs = _as_runs(sides, work, seed)
        report = _once(lambda: diff(*runs, **options))
        objection = _objection(report, options["offset"])
        if store_as is not None and not objection:
            _once(lambda: _replace(store_as, work / "a"))
    except BaseException:
        shutil.rmtree(work, ignore_errors=True)
        raise
    if objection:
        command = shlex.join(["firstdiff", "diff", *(os.fspath(run) for run in runs)])
        raise AssertionError(f"{subject} {objection}\n\n{report}\n\nThe runs are kept for `{command}`.{advice}")
    _once(lambda: shutil.rmtree(work, ignore_errors=True))
    return report


def _check_replaceable(trace: Path) -> None:
    if not os.path.lexists(trace):
        return
    if not trace.is_dir() or not all(
        any(fnmatch.fnmatch(entry.name, pattern) for pattern in _RUN_ENTRIES) for entry in trace.iterdir()
    ):
        raise Error(f"{trace} holds something other than a trace, and is left alone; store the trace in a new folder")
    if any(trace.iterdir()) and not any(trace.glob("launch-*.fdt")):
        raise Error(f"{trace} is not a firstdiff run, and is left alone; store the trace in a new folder")


def _replace(trace: Path, run: Path) -> None:
    """The old trace goes only once the new one is whole, and beside it."""
    trace = trace.resolve()
    trace.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=trace.parent, prefix=f".{trace.name}-") as staging:
        shutil.copytree(run, Path(staging, "new"))
        if trace.exists():
            trace.rename(Path(staging, "old"))
        Path(staging, "new").rename(trace)


def store_trace(
    train: _Training,
    trace: _Folder,
    *,
    seed: int | None = 0,
    tolerance: float | Literal["auto"] | None = None,
    ignore: Iterable[str] = (),
) -> Report:
    """Record `train` into the folder `trace`, in place of any trace that is there.

    It is called twice, and nothing is stored unless it repeats itself. Returns the report of that comparison.
    """
    __tracebackhide__ = True
    _once(lambda: _check_replaceable(Path(trace)))
    options = {"tolerance": tolerance, "offset": 0, "ignore": ignore}
    return _compare([train, train], seed, options, "no trace was stored: two calls of the function", "", Path(trace))


def assert_trains_identically(
    a: _Training | _Folder,
    b: _Training | _Folder,
    *,
    seed: int | None = 0,
    tolerance: float | Literal["auto"] | None = None,
    offset: int = 0,
    ignore: Iterable[str] = (),
) -> Report:
    """Fail, with the report, unless `a` and `b` train identically for the same number of steps.

    Each is a function that takes no arguments, or the folder of a stored trace. A function starts with the generators
    of torch, numpy and `random` set to `seed`, unless that is None. The other options are those of `firstdiff.diff`.
    With FIRSTDIFF_UPDATE=1 in the environment, a function's trace is stored in the folder that it is compared with.
    """
    __tracebackhide__ = True
    options = {"tolerance": tolerance, "offset": offset, "ignore": ignore}
    functions = [side for side in (a, b) if callable(side)]
    folders = [side for side in (a, b) if not callable(side)]
    for folder in folders:
        if not isinstance(folder, str | os.PathLike):
            raise Error(f"got a {type(folder).__name__}; give the function that trains, not what it returns")
    if len(functions) != 1:
        return _compare([a, b], seed, options, "the two")
    trace = os.fspath(folders[0])
    if os.environ.get(_UPDATE) == "1":
        report = store_trace(functions[0], trace, seed=seed, tolerance=tolerance, ignore=ignore)
        warnings.warn(f"{_UPDATE}=1: stored a new trace in {trace}, and did not compare with the old", stacklevel=2)
        return report
    if not _once(lambda: os.path.exists(trace)):
        raise AssertionError(f"there is no trace at {trace}; run the test once with {_UPDATE}=1 to store it")
    advice = f"\nIf the change is meant, run the test once with {_UPDATE}=1 to store the new trace."
    return _compare([a, b], seed, options, "the function and its stored trace", advice)
