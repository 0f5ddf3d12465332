"""Audits healthy models in each precision, and prints how near they come to a finding. Any finding is a failure.

With --cost it times `--sample 1%` against a plain step instead. docs/reference/benchmarks.md has the method.
"""

import argparse
import copy
import functools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch
from audited_models import JOBS, Job
from llama import Shape, Training
from timing import cpu_seconds, median_ratio, print_table, take_turns
from training import CASES, STEADY_HEAP

from firstdiff._audit import api, bridge, session

# The dtype of the weights, and that of autocast.
PRECISIONS = {
    "float32": (torch.float32, None),
    "bfloat16": (torch.bfloat16, None),
    "autocast bfloat16": (torch.float32, torch.bfloat16),
    "autocast float16": (torch.float32, torch.float16),
}
SAMPLE, SAMPLE_LIMIT = 0.01, 1.05


def _scaled(record: Any, factor: float) -> Any:
    record = copy.deepcopy(record)
    steps = [step for argument in record.get("inputs", ()) for step in argument["steps"]]
    for part in record.get("outputs", []) + steps:
        part.update({key: value * factor for key, value in part.items() if key.endswith("error")})
    return record


def _margin(record: bridge.Record) -> float:
    """How many times its errors could be before the audit spoke of them, to within 19% and up to 256."""
    factors = [2 ** (power / 4) for power in range(33)]
    if not bridge.is_suspect(_scaled(record, factors[-1])):
        return factors[-1]
    return next(factor for factor in factors if bridge.is_suspect(_scaled(record, factor)))


def _train(job: Callable[[], Job], precision: str) -> None:
    dtype, short = PRECISIONS[precision]
    torch.manual_seed(0)
    model, loss = job()
    optimizer = torch.optim.AdamW(model.to(dtype).parameters(), 1e-2, foreach=short is not None)
    scaler = torch.amp.GradScaler("cpu", 1024, enabled=short == torch.float16)
    for _ in range(2):
        with torch.autocast("cpu", short, enabled=short is not None):
            value = loss()
        torch.autograd.backward(scaler.scale(value))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def _train_all() -> None:
    """Under the audit. Every call gets all the measurements that otherwise only a suspect gets."""
    records: list[bridge.Record] = []

    def keep(_: object, record: bridge.Record) -> int:
        records.append(record)
        return bridge.suspicion_of(record)

    rows = []
    with (
        mock.patch("firstdiff._audit.ops.is_suspect", bool),
        mock.patch("firstdiff._audit.backward.is_suspect", bool),
        mock.patch.object(session.Session, "_fault_to_log", keep),
    ):
        for precision in PRECISIONS:
            for job in JOBS:
                # oneDNN has no float16 LSTM on most CPUs.
                torch._C._set_mkldnn_enabled(not precision.endswith(" float16"))
                _train(job, precision)
            for check in ("op", "backward"):
                margins = sorted((_margin(each), each["op"]) for each in records if each["check"] == check)
                least = {op: margin for margin, op in reversed(margins)}
                nearest = [f"{op} {least[op]:.0f}" for op in sorted(least, key=least.__getitem__)]
                rows.append({"precision": precision, "check": check, "calls": str(len(margins))})
                rows[-1]["nearest, and its margin"] = ", ".join(nearest[:3])
            records.clear()
    print_table("Healthy calls", rows)


def check_accuracy() -> bool:
    command = ["firstdiff", "audit", "--json", "--steps", "0:", "--", sys.executable, __file__, "--inside"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    failures = [op for row in report["audit"]["unchecked"] if row["reason"] == "failed" for op in row["ops"]]
    print(*(finding["summary"] for finding in report["findings"]), *report["warnings"], *failures, sep="\n")
    print(f"{report['verdict']}: {len(report['findings'])} findings in {report['compared']['ops']} distinct ops")
    return bool(report["verdict"] == "identical" and not failures)


@functools.cache
def _training(shape: Shape, folder: str | None) -> Training:
    torch.set_num_threads(1)
    if folder:
        os.environ.update(FIRSTDIFF_AUDIT=folder, FIRSTDIFF_AUDIT_STEPS="1000000:", FIRSTDIFF_AUDIT_SAMPLE=str(SAMPLE))
        api.start_from_environment()
    return Training(shape)


def _turn(shape: Shape, steps: int, folder: str | None) -> float:
    return cpu_seconds(_training(shape, folder).step, steps)


def check_cost(rounds: int) -> bool:
    """A sampled op is sometimes a large one, so it takes the sum of the turns as well as their median."""
    os.environ.update(STEADY_HEAP)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    spawn, rows, is_met = multiprocessing.get_context("spawn"), [], True
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn) as plain,
        ProcessPoolExecutor(1, spawn) as audited,
    ):
        for case in CASES[:2]:

            def turn(pool: ProcessPoolExecutor, into: str | None, case: Any = case) -> float:
                return pool.submit(_turn, case.shape, case.steps, into).result()

            rivals = {"plain": functools.partial(turn, plain, None), "audit": functools.partial(turn, audited, folder)}
            times = take_turns(rivals, rounds)
            ratio = sum(times["audit"]) / sum(times["plain"])
            is_met &= ratio <= SAMPLE_LIMIT
            median = median_ratio(times["audit"], times["plain"])
            rows.append({"width": str(case.shape.width), "in all": f"{ratio:.3f}", "median": f"{median:.3f}"})
    print_table("A step with 1% of its ops repeated, over a plain one", rows)
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cost", action="store_true")
    parser.add_argument("--rounds", type=int, default=100, help="timed turns of --cost (default: 100)")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.inside:
        _train_all()
        return 0
    return 0 if (check_cost(options.rounds) if options.cost else check_accuracy()) else 1


if __name__ == "__main__":
    sys.exit(main())
