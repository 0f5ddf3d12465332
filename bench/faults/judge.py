"""Holds a report against where the injector knows that the fault went. It uses the trace, and not the analysis."""

import json
import subprocess
from pathlib import Path
from typing import Any

from .injector import CAUSES, Fault, Truth


def _first_serial(run: Path, rank: int, truth: Truth) -> int | None:
    command = ["firstdiff", "show", str(run), "--json", "--rank", str(rank), "--step", str(truth.step)]
    ops = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["ops"]
    tensors, digest = ("inputs", truth.reads) if truth.writes is None else ("outputs", truth.writes)
    for op in ops:
        if op["kind"] == "compute" and any(t["digest"] and int(t["digest"], 16) == digest for t in op[tensors]):
            return int(op["serial"])
    return None


def _lines(place: dict[str, Any] | None) -> list[int]:
    return [frame["line"] for frame in (place["stack"] if place else []) if frame["file"].endswith("faults/job.py")]


def _is_at_op(finding: dict[str, Any], run: Path, fault: Fault, truth: Truth) -> bool:
    if truth.writes is None and truth.reads is None:
        is_one_sided = fault.kind != "skipped op" or finding["b"] is None
        return truth.line in _lines(finding["a"]) and finding["module"] == truth.module and is_one_sided
    if fault.kind == "extra draw" and not any(truth.line in _lines(other["place"]) for other in finding["related"]):
        return False
    return bool(finding["b"]) and finding["b"]["serial"] == _first_serial(run, fault.rank, truth)


def mistake(report: dict[str, Any], run: Path, fault: Fault, truth: Truth) -> str | None:
    """What is wrong with the report of a fault that reached training state, or None."""
    findings = report["findings"]
    said = "; ".join(f"{f['cause']} at step {f['step']} on rank {f['rank']}: {f['summary']}" for f in findings)
    if len(findings) != 1:
        return f"{len(findings)} findings: {said}"
    finding = findings[0]
    if (finding["cause"], finding["step"], finding["rank"]) != (CAUSES[fault.kind], truth.step, fault.rank):
        return said
    return None if _is_at_op(finding, run, fault, truth) else f"another op than {truth}: {said}"
