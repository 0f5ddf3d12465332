"""What `firstdiff diff` takes in time and memory, on long, wide and hostile runs.

bench/replay.c makes them from a few really recorded steps of a Llama under DDP, with tiny tensors.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from timing import print_table

from firstdiff._library import PACKAGE

COMMAND = PACKAGE / "bin" / "firstdiff"
REPLAY = PACKAGE.parent.parent / "bench_replay"
OPEN_FILES = 256
MOST_SECONDS, MOST_MEGABYTES, FEWEST_OPS_A_SECOND, MOST_GROWTH = 5, 500, 2e6, 12
STEPS, RANKS, FAULTY_RANK, STEPS_OF_EACH_RANK = 10_000, 1024, 700, 10

PATTERN = """
import sys, torch, firstdiff
from llama import Shape, Training

with firstdiff.record(sys.argv[1]):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    training = Training(Shape(width=8, hidden=16, heads=2, layers=5, vocabulary=16, batch=1, tokens=8))
    training.model = torch.nn.parallel.DistributedDataParallel(training.model)
    for _ in range(4):
        training.step()
"""

# A child's peak of memory starts at its parent's size, so the parent must be small.
METER = """
import os, resource, sys, time

resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[1]),) * 2)
start = time.perf_counter()
usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)[2]
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, file=sys.stderr)
"""


@dataclass(frozen=True)
class Cost:
    runs: tuple[Path, Path]
    report: dict[str, Any]
    seconds: float
    cpu_seconds: float
    megabytes: float
    records: int = 0

    @property
    def ops(self) -> int:
        return 2 * int(self.report["compared"]["ops"])


def _free_all_cores() -> None:
    os.sched_setaffinity(0, range(os.cpu_count() or 1))


def _diff(a: Path, b: Path) -> Cost:
    command = [sys.executable, "-S", "-c", METER, str(OPEN_FILES), str(COMMAND), "diff", "--json", str(a), str(b)]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=_free_all_cores, check=True)
    seconds, cpu_seconds, megabytes = map(float, done.stderr.splitlines()[-1].split())
    return Cost((a, b), json.loads(done.stdout), seconds, cpu_seconds, megabytes)


class Bench:
    def __init__(self, folder: Path, rounds: int) -> None:
        self.folder, self.rounds = folder, rounds
        self.rows: list[dict[str, str]] = []
        self.misses: list[str] = []
        self.records: dict[Path, int] = {}
        self.pattern = folder / "pattern"
        script = folder / "train.py"
        script.write_text(PATTERN)
        path = os.pathsep.join([str(Path(__file__).resolve().parent), str(PACKAGE.parent)])
        subprocess.run([sys.executable, script, self.pattern], env=os.environ | {"PYTHONPATH": path}, check=True)

    def _replay(self, options: str) -> Path:
        run = self.folder / "runs" / options.replace(" ", "")
        if not run.exists():
            command = [str(REPLAY), str(self.pattern), str(run), *options.split()]
            self.records[run] = int(subprocess.check_output(command, preexec_fn=_free_all_cores))
        return run

    def clear(self) -> None:
        shutil.rmtree(self.folder / "runs")

    def compare(self, name: str, a: str, b: str, origin: tuple[int, int] | None) -> Cost:
        """`a` and `b` are options of the replay, and `origin` is the step and rank of the fault that they plant."""
        (self.folder / "runs").mkdir(exist_ok=True)
        with ThreadPoolExecutor() as pool:
            runs = list(pool.map(self._replay, (a, b)))
        costs = [_diff(*runs)]
        while len(costs) < self.rounds and sum(cost.seconds for cost in costs) < 2:
            costs.append(_diff(*runs))
        cost = sorted(costs, key=lambda cost: cost.cpu_seconds)[(len(costs) - 1) // 2]
        cost = replace(cost, records=sum(self.records[run] for run in runs))
        found = [
            (one["cause"], (one["a"] or one["b"])["op"], one["step"], one["rank"]) for one in cost.report["findings"]
        ]
        if not found or (origin and found != [("operator", "aten::silu", *origin)]):
            self.misses.append(f"{name}: the fault was not placed: {found[:3]}")
        self.rows.append(
            {
                "runs": name,
                "ops": f"{cost.ops:,}",
                "records": f"{cost.records:,}",
                "seconds": f"{cost.seconds:.2f}",
                "CPU seconds": f"{cost.cpu_seconds:.2f}",
                "MB": f"{cost.megabytes:.0f}",
            }
        )
        return cost

    def limit(self, what: str, value: float, unit: str, *, least: float = 0, most: float = float("inf")) -> None:
        line = f"{what}: {value:.3g} {unit}; the limit is {least or most:g}"
        print(line, flush=True)
        if not least <= value <= most:
            self.misses.append(line)

    def check_alignment(self, name: str, cost: Cost) -> None:
        rate = cost.ops / cost.cpu_seconds
        self.limit(name, rate / 1e6, "million ops a CPU second", least=FEWEST_OPS_A_SECOND / 1e6)
        print(f"{name}: {cost.records / cost.cpu_seconds / 1e6:.3g} million records a CPU second")
        self.limit(name, cost.megabytes, "MB", most=MOST_MEGABYTES)

    def check_growth(self, name: str, small: Cost, large: Cost) -> None:
        """The two take turns, for as long as that is quick."""
        ratios = [large.cpu_seconds / small.cpu_seconds]
        while len(ratios) < self.rounds and len(ratios) * large.seconds < 20:
            ratios.append(_diff(*large.runs).cpu_seconds / _diff(*small.runs).cpu_seconds)
        self.limit(f"{name}, 10 times the ops", statistics.median(ratios), "times the time", most=MOST_GROWTH)


def _many_steps(bench: Bench) -> None:
    name, sound = f"{STEPS:,} steps", f"--steps {STEPS}"
    late = bench.compare(f"{name}, fault in the last", sound, f"{sound} --fault {STEPS - 1}", (STEPS - 1, 0))
    bench.limit(f"{name}, fault in the last", late.seconds, "s", most=MOST_SECONDS)
    early = bench.compare(f"{name}, fault in the first", sound, f"{sound} --fault 0", (0, 0))
    bench.check_alignment(f"{name}, all aligned", early)
    sound = f"--steps {STEPS // 10}"
    tenth = bench.compare(f"{STEPS // 10:,} steps, fault in the first", sound, f"{sound} --fault 0", (0, 0))
    bench.check_growth("aligned steps", tenth, early)


def _many_ranks(bench: Bench) -> None:
    name, sound = f"{RANKS:,} ranks", f"--ranks {RANKS} --steps {STEPS_OF_EACH_RANK}"
    faulty, last = f"{sound} --faulty-rank {FAULTY_RANK} --fault", STEPS_OF_EACH_RANK - 1
    late = bench.compare(f"{name}, fault on one in the last step", sound, f"{faulty} {last}", (last, FAULTY_RANK))
    bench.limit(f"{name}, fault on one in the last step", late.seconds, "s", most=MOST_SECONDS)
    early = bench.compare(f"{name}, fault on one in the first step", sound, f"{faulty} 0", (0, FAULTY_RANK))
    bench.check_alignment(f"{name}, all aligned", early)


def _one_step(bench: Bench) -> None:
    def compare(name: str, size: int, a: str, b: str, origin: tuple[int, int] | None) -> None:
        sizes = [{"n": n, "more": n + n // 100} for n in (size, 10 * size)]
        costs = [bench.compare(name, a.format(**size), b.format(**size), origin) for size in sizes]
        bench.check_growth(name, *costs)

    long = "--one-step --steps {n}"
    compare("one long step", 20, long, f"{long} --fault 0", (0, 0))
    compare("one long step, unrelated", 20, long, f"{long} --unrelated", None)
    compare("identical ops", 40_000, "--steps 1 --repeat {n}", "--steps 1 --repeat {more} --fault 0", None)
    compare("unrelated steps", 50, "--steps {n}", "--steps {n} --unrelated", None)


PARTS = {"steps": _many_steps, "ranks": _many_ranks, "growth": _one_step}


def run(rounds: int, only: str | None = None) -> list[str]:
    """Prints the figures, and returns the limits that they miss."""
    print("\nAn op is one that computes, in either run; records also count views, allocations and marks.")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), rounds)
        for name, part in PARTS.items():
            if only in (None, name):
                part(bench)
                bench.clear()
    print_table(f"firstdiff diff on {os.cpu_count()} cores, with at most {OPEN_FILES} open files", bench.rows)
    return bench.misses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part")
    sys.exit("\n".join(f"missed: {miss}" for miss in run(5, parser.parse_args().only)) or 0)
