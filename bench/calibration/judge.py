"""Holds the reports of a corpus's pairs against its manifest, and prints the scores."""

import json
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from .plan import PRECISIONS, SIZES, TARGET_SIZE

FIXED_TOLERANCE = {"float32": "1e-4", "bfloat16": "0.1", "autocast": "0.1"}
UNDECIDED_LIMIT = 0.02
DETECTION_TARGET = 0.95
CALLS = ("rounding", "undecided", "fault")


@dataclass
class Result:
    pair: dict[str, Any]  # as the manifest has it
    auto: dict[str, Any]  # the report with `--tolerance auto`
    fixed: dict[str, Any]  # and with a fixed tolerance

    @property
    def call(self) -> str:
        """What the report makes of the pair. A healthy pair passes only with the verdict `identical`."""
        if self.auto["verdict"] == "diverged" or self.auto.get("difference") == "fault":
            return "fault"
        return "rounding" if self.auto["verdict"] == "identical" else "undecided"

    def _at_module(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        findings = report["findings"] if report["verdict"] == "diverged" else []
        return [finding for finding in findings if finding["module"] in self.pair["fault"]["modules"]]

    @property
    def is_found(self) -> bool:
        return any(finding.get("kind") == "fault" for finding in self._at_module(self.auto))

    @property
    def origins(self) -> int:
        """A healthy twin may be undecided by itself, so only faults count."""
        return sum(finding["kind"] == "fault" for finding in self.auto["findings"])

    @property
    def is_found_by_fixed(self) -> bool:
        return bool(self._at_module(self.fixed))

    @property
    def has_target_size(self) -> bool:
        return bool(self.pair["fault"]["size"] == TARGET_SIZE[self.pair["precision"]])

    def __str__(self) -> str:
        pair, fault = self.pair, self.pair["fault"]
        title = (
            f"{pair['architecture']}, {pair['precision']}, {pair['optimizer']}, {pair['twin']}, {pair['steps']} steps"
        )
        if fault:
            title += (
                f", {_percent(fault['size'])} in {fault['direction']} of {fault['modules'][0]} at step {fault['step']}"
            )
        findings = [
            f"{f.get('kind')} in {f['phase']} of {f['module']} at step {f['step']}" for f in self.auto["findings"]
        ]
        outcome = "; ".join([self.auto["verdict"], *findings[:3]])
        return f"{title}\n    {outcome}\n    {pair['a']} {pair['b']}"


def _percent(size: float) -> str:
    return f"{100 * size:g}%"


def _diff(pair: dict[str, Any], *options: str) -> dict[str, Any]:
    command = ["firstdiff", "diff", pair["a"], pair["b"], "--json", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (0, 1, 2) or not done.stdout:
        return {"verdict": "error", "findings": [], "error": f"{' '.join(command)}: {done.returncode} {done.stderr}"}
    return dict(json.loads(done.stdout))


def _compare(pair: dict[str, Any]) -> Result:
    fixed = _diff(pair, "--boundaries", "--tolerance", FIXED_TOLERANCE[pair["precision"]])
    return Result(pair, _diff(pair, "--tolerance", "auto"), fixed)


def _print_healthy(results: list[Result]) -> None:
    def row(title: str, group: list[Result]) -> None:
        calls = Counter(result.call for result in group)
        passed = sum(result.fixed["verdict"] == "identical" for result in group)
        print(f"{title:20}{len(group):7}" + "".join(f"{calls[call]:11}" for call in CALLS) + f"{passed:15}")

    print(f"{'healthy':20}{'pairs':>7}" + "".join(f"{call:>11}" for call in CALLS) + f"{'fixed: passed':>15}")
    for key in ("architecture", "precision", "twin"):
        for title in dict.fromkeys(result.pair[key] for result in results):
            row(title, [result for result in results if result.pair[key] == title])
        print()
    row("all", results)


def _print_faults(results: list[Result]) -> None:
    print(f"\n{'faults':20}{'pairs':>7}{'diverged':>11}{'found':>13}{'fixed: diverged':>17}{'found':>13}")
    for precision in PRECISIONS:
        for size in SIZES:
            group = [r for r in results if (r.pair["precision"], r.pair["fault"]["size"]) == (precision, size)]
            if not group:
                continue
            auto, fixed = sum(r.is_found for r in group), sum(r.is_found_by_fixed for r in group)
            print(
                f"{precision:10}{_percent(size):>10}{len(group):7}"
                f"{sum(r.auto['verdict'] == 'diverged' for r in group):11}{auto:7}{auto / len(group):6.0%}"
                f"{sum(r.fixed['verdict'] == 'diverged' for r in group):17}{fixed:7}{fixed / len(group):6.0%}"
            )


def _targets(healthy: list[Result], faulty: list[Result]) -> dict[str, bool]:
    calls = Counter(result.call for result in healthy)
    targets = {
        f"no healthy pair is a fault: {calls['fault']} of {len(healthy)}": calls["fault"] == 0,
        f"under {_percent(UNDECIDED_LIMIT)} are undecided: {calls['undecided']} of {len(healthy)}": (
            calls["undecided"] < UNDECIDED_LIMIT * len(healthy)
        ),
    }
    for precision, size in TARGET_SIZE.items():
        found = [r.is_found for r in faulty if r.has_target_size and r.pair["precision"] == precision]
        title = f"{_percent(DETECTION_TARGET)} of gains of {_percent(size)} in {precision} are found"
        targets[f"{title}: {sum(found)} of {len(found)}"] = bool(found) and sum(found) >= DETECTION_TARGET * len(found)
    split = sum(result.origins > 1 for result in faulty)
    targets[f"no single fault gets several findings: {split} of {len(faulty)}"] = split == 0
    return targets


def judge(pairs: list[dict[str, Any]]) -> bool:
    """Prints the misses and the scores, and returns whether the targets are met."""
    # A gain that changed no value, as on an expert that got no token, leaves nothing to find.
    reached = [pair for pair in pairs if not pair["fault"] or pair["fault"]["reached"]]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(_compare, reached))
    healthy = [result for result in results if not result.pair["fault"]]
    faulty = [result for result in results if result.pair["fault"]]
    errors = [report["error"] for result in results for report in (result.auto, result.fixed) if "error" in report]
    for error in errors:
        print(f"error: {error.strip()}")
    for result in healthy:
        if result.call != "rounding":
            print(f"healthy, but {result.call}: {result}")
    for result in faulty:
        if result.origins > 1:
            print(f"several findings: {result}")
        if not result.is_found:
            is_small = result.pair["fault"]["size"] < TARGET_SIZE[result.pair["precision"]]
            print(f"{'missed, below the target size' if is_small else 'missed'}: {result}")
    print()
    _print_healthy(healthy)
    _print_faults(faulty)
    print(f"\n{len(pairs) - len(reached)} gains changed no value, and are left out.")
    unseen = [result.is_found for result in faulty if result.has_target_size and result.pair["part"] == "unseen"]
    print(f"In the models that set no threshold, {sum(unseen)} of {len(unseen)} gains of the target size are found.")
    targets = _targets(healthy, faulty)
    for title, is_met in targets.items():
        print(f"{'met' if is_met else 'MISSED':8}{title}")
    return all(targets.values()) and not errors
