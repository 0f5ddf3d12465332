"""Holds a report against where the injector knows that the fault went. It uses the trace, and not the analysis."""

import json
import subprocess
from pathlib import Path
from typing import Any

from .injector import CAUSES, Fault, Truth


def _first_op(run: Path, rank: int, truth: Truth) -> dict[str, Any]:
    command = ["firstdiff", "show", str(run), "--json", "--rank", str(rank), "--step", str(truth.step)]
    ops = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["ops"]
    tensors, digest = ("inputs", truth.reads) if truth.writes is None else ("outputs", truth.writes)
    for op in ops:
        is_named = op["kind"] == "wait" or (op["kind"] == "compute" and truth.op in ("", op["op"]))
        if is_named and f"{digest:016x}" in (tensor["digest"] for tensor in op[tensors]):
            return dict(op)
    return {}


def _lines(place: dict[str, Any] | None) -> list[int]:
    return [frame["line"] for frame in (place["stack"] if place else []) if frame["file"].endswith("faults/job.py")]


def _is_at_op(finding: dict[str, Any], op: dict[str, Any] | None, fault: Fault, truth: Truth) -> bool:
    if op is None:
        is_one_sided = fault.kind != "skipped op" or finding["b"] is None
        return truth.line in _lines(finding["a"]) and finding["module"] == truth.module and is_one_sided
    if fault.kind == "extra draw" and not any(truth.line in _lines(other["place"]) for other in finding["related"]):
        return False
    if op.get("kind") == "wait":
        return bool(finding["b"]) and finding["b"]["op"] == op["op"] and finding["b"]["serial"] == op["serial"] - 1
    return bool(finding["b"]) and finding["b"]["serial"] == op.get("serial")


def mistake(report: dict[str, Any], run: Path, fault: Fault, truth: Truth) -> str | None:
    """What is wrong with the report of a fault that reached training state, or None."""
    findings = report["findings"]
    said = "; ".join(f"{f['cause']} at step {f['step']} on rank {f['rank']}: {f['summary']}" for f in findings)
    if len(findings) != 1:
        return f"{len(findings)} findings: {said}"
    finding = findings[0]
    op = None if truth.writes is None and truth.reads is None else _first_op(run, fault.rank, truth)
    # gloo copies some results into place with an op, so a fault there spoils the collective that was just launched.
    cause = "collective" if op and op["kind"] == "wait" else CAUSES[fault.kind]
    if (finding["cause"], finding["step"], finding["rank"]) != (cause, truth.step, fault.rank):
        return said
    return None if _is_at_op(finding, op, fault, truth) else f"another op than {truth}: {said}"
