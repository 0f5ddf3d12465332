"""`firstdiff.diff` and its like: the C library's analyses, with their reports as Python objects."""

from __future__ import annotations

import ctypes
import functools
import json
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from html import escape
from typing import Any, Literal, cast

from . import _library

Verdict = Literal["identical", "diverged", "inconclusive"]
Kind = Literal["rounding", "undecided", "fault"]
_PAGE = 0  # an fd_output_kind


class Error(Exception):
    """firstdiff could not do what was asked. The message names the cause and the remedy."""


@dataclass(frozen=True)
class Frame:
    """A line of the job's source."""

    file: str
    line: int
    function: str
    source: str


@dataclass(frozen=True)
class Place:
    """An op of one run. Stacks list the innermost frame first."""

    rank: int
    step: int | None  # None where evidence from elsewhere does not give it
    op: str
    module: str
    user_line: Frame | None
    stack: list[Frame] = field(repr=False)
    forward_stack: list[Frame] = field(repr=False)


@dataclass(frozen=True)
class Finding:
    """One independent origin of a difference. `a` or `b` is None where that run has no such op."""

    cause: str
    confidence: str
    step: int | None
    rank: int
    phase: str
    module: str
    relative_error: float | None
    summary: str
    next: str
    a: Place | None
    b: Place | None
    notes: list[str]
    raw: dict[str, Any] = field(repr=False)

    @property
    def kind(self) -> Kind:
        """Whether it is the same mathematics in another order or precision, or something else."""
        return cast(Kind, self.raw["kind"])


@dataclass(frozen=True)
class Hypothesis:
    """What may be behind the findings, and is not proven. `source` is the URL of a known issue."""

    summary: str
    test: str
    source: str | None
    workaround: str | None


@dataclass(frozen=True)
class Compared:
    """How much the verdict rests on, and how many tensors it could not look at."""

    ranks: int
    steps: int
    ops: int
    unfingerprinted: int


@dataclass(frozen=True)
class Report:
    """`str()` gives the text report, and `raw` the JSON report with all its fields. A notebook shows its page."""

    verdict: Verdict
    compared: Compared
    findings: list[Finding]
    warnings: list[str]
    raw: dict[str, Any] = field(repr=False)
    text: str = field(repr=False)
    _page: str = field(default="", repr=False, compare=False)

    @property
    def difference(self) -> Kind | Literal["none"]:
        """The gravest kind of difference that was seen."""
        return cast(Kind, self.raw["difference"])

    @property
    def hypotheses(self) -> list[Hypothesis]:
        """The likeliest first."""
        return [Hypothesis(**raw) for raw in self.raw["hypotheses"]]

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str | None:
        """The frame keeps the page's script and styles apart from the notebook's.

        A notebook that is not trusted drops the frame and keeps what is inside it, so that is the text report.
        """
        frame = 'title="firstdiff report" sandbox="allow-scripts allow-popups" width="100%" height="760"'
        if not self._page:
            return None
        return (
            f'<iframe {frame} style="border: 0" srcdoc="{escape(self._page)}"><pre>{escape(self.text)}</pre></iframe>'
        )

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        """For IPython where it shows no HTML."""
        printer.text(self.text)


def _frame(raw: dict[str, Any]) -> Frame:
    return Frame(raw["file"], raw["line"], raw["function"], raw["source"])


def _place(raw: dict[str, Any] | None) -> Place | None:
    if raw is None:
        return None
    return Place(
        **{key: raw[key] for key in ("rank", "step", "op", "module")},
        user_line=_frame(raw["user_line"]) if raw["user_line"] else None,
        stack=[_frame(frame) for frame in raw["stack"]],
        forward_stack=[_frame(frame) for frame in raw["forward_stack"]],
    )


def _finding(raw: dict[str, Any]) -> Finding:
    plain = ("cause", "confidence", "step", "rank", "phase", "module", "relative_error", "summary", "next", "notes")
    return Finding(**{key: raw[key] for key in plain}, a=_place(raw["a"]), b=_place(raw["b"]), raw=raw)


@functools.cache
def _functions() -> ctypes.CDLL:
    """The library, with prototypes. Looking up a name in it also finds those of libc, which it links."""
    library = _library.load()
    pointer, text, status = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int
    error = ctypes.POINTER(_library.Message)
    prototypes: dict[str, tuple[Any, list[Any]]] = {
        "fd_options_new": (pointer, []),
        "fd_options_free": (None, [pointer]),
        "fd_options_auto_tolerance": (None, [pointer]),
        "fd_options_tolerance": (status, [pointer, ctypes.c_double, error]),
        "fd_options_offset": (None, [pointer, ctypes.c_int64]),
        "fd_options_boundaries": (None, [pointer]),
        "fd_options_map": (status, [pointer, text, error]),
        "fd_options_ignore": (status, [pointer, text, error]),
        "fd_options_catalogue": (status, [pointer, text, error]),
        "fd_options_output": (None, [pointer, ctypes.c_int]),
        "fd_output_check": (status, [ctypes.c_int, text, error]),
        "fd_report_save": (status, [pointer, ctypes.c_int, text, error]),
        "fd_diff": (status, [text, text, pointer, pointer, error]),
        "fd_options_replicated": (status, [pointer, text, error]),
        "fd_options_sharded": (status, [pointer, text, error]),
        "fd_options_tied": (status, [pointer, text, error]),
        "fd_replicas": (status, [text, pointer, pointer, error]),
        "fd_races": (status, [text, pointer, pointer, error]),
        "fd_spikes": (status, [text, pointer, pointer, error]),
        "fd_report_write_html": (status, [pointer, pointer, error]),
        "fd_explain": (status, [text, pointer, pointer, error]),
        "fd_rollouts": (status, [text, pointer, pointer, error]),
        "fd_report_write_text": (status, [pointer, pointer, ctypes.c_bool, error]),
        "fd_report_write_json": (status, [pointer, pointer, error]),
        "fd_report_free": (None, [pointer]),
        "open_memstream": (pointer, [pointer, pointer]),
        "fclose": (status, [pointer]),
        "free": (None, [pointer]),
    }
    for name, (result, parameters) in prototypes.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def _call(function: Callable[..., int], *arguments: object) -> None:
    message = _library.Message()
    if function(*arguments, ctypes.byref(message)):
        # It may quote a trace, and a traceback would print it as it is.
        raise Error("".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(message)))


def _written(writer: Callable[..., int], report: ctypes.c_void_p, *arguments: object) -> str:
    library = _functions()
    start, size = ctypes.c_void_p(), ctypes.c_size_t()
    stream = library.open_memstream(ctypes.byref(start), ctypes.byref(size))
    if not stream:
        raise MemoryError
    try:
        _call(writer, report, stream, *arguments)
        return ctypes.string_at(start, size.value).decode(errors="replace")
    finally:
        library.fclose(stream)
        library.free(start)


def _c_string(text: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise Error(f"{text!r} holds a NUL character, which no path or pattern can; remove it")
    return encoded


def diff(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    tolerance: float | Literal["auto"] | None = None,
    offset: int | None = None,
    ignore: Iterable[str] = (),
    boundaries: bool = False,
    map: str | os.PathLike[str] | None = None,
    catalogue: str | os.PathLike[str] | None = None,
    html: str | os.PathLike[str] | None = None,
    perfetto: str | os.PathLike[str] | None = None,
    evidence: str | os.PathLike[str] | None = None,
) -> Report:
    """Say where the runs in the folders `a` and `b` first differ, and why.

    `tolerance="auto"` lets rounding pass and nothing else; with a number, training state within that relative error
    counts as the same. Step s of `b` is step s + `offset` of `a`; without it, the offset is found from the parameters.
    `ignore` holds shell patterns for state, modules, ops and `file:line` places to leave out. `catalogue` is a file of
    known issues to look for, beside the built-in ones. `boundaries` compares modules' outputs and training state and
    pairs no ops, as is done when the layouts differ. `map` is a file that pairs parameters or modules by name.
    `html`, `perfetto` and `evidence` name files to write the page, the timeline and the packet to.
    Raises `Error` if the runs cannot be compared, or a file cannot be written.
    """
    return _ask(
        _functions().fd_diff,
        [a, b],
        (html, perfetto, evidence),
        tolerance=tolerance,
        offset=offset,
        ignore=ignore,
        boundaries=boundaries,
        name_map=map,
        catalogue=catalogue,
    )


def rollouts(
    run: str | os.PathLike[str],
    *,
    html: str | os.PathLike[str] | None = None,
    perfetto: str | os.PathLike[str] | None = None,
    evidence: str | os.PathLike[str] | None = None,
) -> Report:
    """Say where, in the run in this folder, the sampler and the trainer compute other values for the same tokens."""
    return _ask(_functions().fd_rollouts, [run], (html, perfetto, evidence))


def explain(
    file: str | os.PathLike[str],
    *,
    catalogue: str | os.PathLike[str] | None = None,
    html: str | os.PathLike[str] | None = None,
    perfetto: str | os.PathLike[str] | None = None,
    evidence: str | os.PathLike[str] | None = None,
) -> Report:
    """Diagnose from an evidence packet or an OpGuard timeline. Raises `Error` if the file cannot be read as one."""
    return _ask(_functions().fd_explain, [file], (html, perfetto, evidence), catalogue=catalogue)


def replicas(
    run: str | os.PathLike[str],
    *,
    replicas: Mapping[str, Any] | None = None,
    tied: Iterable[Sequence[str]] = (),
    ignore: Iterable[str] = (),
    catalogue: str | os.PathLike[str] | None = None,
    html: str | os.PathLike[str] | None = None,
    perfetto: str | os.PathLike[str] | None = None,
    evidence: str | os.PathLike[str] | None = None,
) -> Report:
    """Say which parameters that should be equal across the run's ranks are not, and where that starts.

    `replicas` and `tied` overrule which ranks must agree, as they do for `ReplicaGuard`. The rest is as for `diff`.
    """
    from ._guard.settings import check_ties, make_rules

    library = _functions()
    rules: list[tuple[Callable[..., int], str]] = []
    for pattern, groups in make_rules(replicas):
        ranks = "@" + "/".join(",".join(map(str, group)) for group in groups) if groups else ""
        rules.append((library.fd_options_sharded if groups == () else library.fd_options_replicated, pattern + ranks))
    ties = list(tied)
    check_ties(ties)
    rules += [(library.fd_options_tied, ",".join(tie)) for tie in ties]
    return _ask(library.fd_replicas, [run], (html, perfetto, evidence), ignore=ignore, catalogue=catalogue, rules=rules)


def races(
    run: str | os.PathLike[str],
    *,
    ignore: Iterable[str] = (),
    html: str | os.PathLike[str] | None = None,
    perfetto: str | os.PathLike[str] | None = None,
    evidence: str | os.PathLike[str] | None = None,
) -> Report:
    """Say where the run used a tensor that a collective or another stream could still be using.

    The verdict `diverged` means that a race was found. The options are as for `diff`.
    """
    return _ask(_functions().fd_races, [run], (html, perfetto, evidence), ignore=ignore)


def spikes(
    run: str | os.PathLike[str], *, ignore: Iterable[str] = (), html: str | os.PathLike[str] | None = None
) -> Report:
    """Follow each spike in the run's loss or gradients, and its first NaN, back to where it starts.

    The verdict `diverged` means that one was found. The options are as for `diff`.
    """
    return _ask(_functions().fd_spikes, [run], (html,), ignore=ignore)


def _is_in_notebook() -> bool:
    return "ipykernel" in sys.modules or "marimo" in sys.modules


def _prepare_outputs(
    options: int, files: Iterable[str | os.PathLike[str] | None], inputs: list[str | os.PathLike[str]]
) -> dict[int, bytes]:
    """`files` are in the order of fd_output_kind."""
    outputs = {kind: _c_string(file) for kind, file in enumerate(files) if file is not None}
    taken = [os.path.realpath(_c_string(path)) for path in inputs]
    for kind, path in outputs.items():
        if os.path.realpath(path) in taken:
            raise Error(f"{os.fsdecode(path)!r} is also an input or another output; give each output its own file")
        taken.append(os.path.realpath(path))
        _call(_functions().fd_output_check, kind, path)
        _functions().fd_options_output(options, kind)
    return outputs


def _ask(
    question: Callable[..., int],
    paths: list[str | os.PathLike[str]],
    files: Iterable[str | os.PathLike[str] | None] = (),
    *,
    tolerance: float | Literal["auto"] | None = None,
    offset: int | None = None,
    ignore: Iterable[str] = (),
    boundaries: bool = False,
    name_map: str | os.PathLike[str] | None = None,
    catalogue: str | os.PathLike[str] | None = None,
    rules: Iterable[tuple[Callable[..., int], str]] = (),
) -> Report:
    library = _functions()
    with ExitStack() as cleanup:
        options = library.fd_options_new()
        if not options:
            raise MemoryError
        cleanup.callback(library.fd_options_free, options)
        if tolerance == "auto":
            library.fd_options_auto_tolerance(options)
        elif tolerance is not None:
            _call(library.fd_options_tolerance, options, float(tolerance))
        if offset is not None:
            if abs(operator.index(offset)) >= 2**53:
                raise Error(f"no run has {offset} steps; give as the offset the step at which run B was resumed")
            library.fd_options_offset(options, offset)
        for pattern in [ignore] if isinstance(ignore, str) else ignore:
            _call(library.fd_options_ignore, options, _c_string(pattern))
        if boundaries:
            library.fd_options_boundaries(options)
        if name_map is not None:
            _call(library.fd_options_map, options, _c_string(name_map))
        if catalogue is not None:
            _call(library.fd_options_catalogue, options, _c_string(catalogue))
        for add_rule, rule in rules:
            _call(add_rule, options, _c_string(rule))
        outputs = _prepare_outputs(options, files, [*paths, *([] if name_map is None else [name_map])])
        # The charts are drawn from the runs, which may be gone by the time that the page is shown. That takes time.
        if _is_in_notebook():
            library.fd_options_output(options, _PAGE)
        report = ctypes.c_void_p()
        _call(question, *map(_c_string, paths), options, ctypes.byref(report))
        cleanup.callback(library.fd_report_free, report)
        for kind, path in outputs.items():
            _call(library.fd_report_save, report, kind, path)
        raw = json.loads(_written(library.fd_report_write_json, report))
        text = _written(library.fd_report_write_text, report, False)
        page = _written(library.fd_report_write_html, report)
    compared = Compared(*(raw["compared"][key] for key in ("ranks", "steps", "ops", "unfingerprinted")))
    findings = [_finding(finding) for finding in raw["findings"]]
    return Report(raw["verdict"], compared, findings, raw["warnings"], raw, text.rstrip("\n"), page)
