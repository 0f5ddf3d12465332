"""What `firstdiff diff` and the other analyses take in time and memory, on long, wide and hostile runs.

bench/replay.c makes most from a few really recorded steps of a Llama under DDP, with tiny tensors. The rest are
recordings of bench/analysis_jobs.py.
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
WIDE = 256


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
print(time.perf_counter() - start, usage.ru_utime, usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, file=sys.stderr)
"""


@dataclass(frozen=True)
class Cost:
    runs: tuple[Path, ...]
    report: dict[str, Any]
    seconds: float
    user_seconds: float
    kernel_seconds: float
    megabytes: float
    records: int = 0

    @property
    def cpu_seconds(self) -> float:
        return self.user_seconds + self.kernel_seconds

    @property
    def ops(self) -> int:
        return len(self.runs) * int(self.report["compared"]["ops"])


def _free_all_cores() -> None:
    os.sched_setaffinity(0, range(os.cpu_count() or 1))


def measure_command(*runs: Path, words: str = "diff") -> Cost:
    command = [
        sys.executable,
        "-S",
        "-c",
        METER,
        str(OPEN_FILES),
        str(COMMAND),
        *words.split(),
        "--json",
        *map(str, runs),
    ]
    env = os.environ | {"FIRSTDIFF_MEMORY_MB": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True, preexec_fn=_free_all_cores, check=True)
    seconds, user_seconds, kernel_seconds, megabytes = map(float, done.stderr.splitlines()[-1].split())
    return Cost(runs, json.loads(done.stdout), seconds, user_seconds, kernel_seconds, megabytes)


class Bench:
    def __init__(self, folder: Path, rounds: int) -> None:
        self.folder, self.rounds = folder, rounds
        self.rows: list[dict[str, str]] = []
        self.misses: list[str] = []
        self.records: dict[Path, int] = {}
        self.pattern = folder / "pattern"
        script = folder / "train.py"
        script.write_text(PATTERN)
        self._python(script, self.pattern)

    def _python(self, *arguments: Path | str) -> None:
        path = os.pathsep.join([str(Path(__file__).resolve().parent), str(PACKAGE.parent)])
        subprocess.run([sys.executable, *arguments], env=os.environ | {"PYTHONPATH": path}, check=True)

    def replay(self, options: str) -> Path:
        (self.folder / "runs").mkdir(exist_ok=True)
        run = self.folder / "runs" / options.replace(" ", "")
        if not run.exists():
            command = [str(REPLAY), str(self.pattern), str(run), *options.split()]
            self.records[run] = int(subprocess.check_output(command, preexec_fn=_free_all_cores))
        return run

    def clear(self) -> None:
        shutil.rmtree(self.folder / "runs")

    def compare(self, name: str, a: str, b: str, origin: tuple[int, int] | None) -> Cost:
        """`a` and `b` are options of the replay, and `origin` is the step and rank of the fault that they plant."""
        with ThreadPoolExecutor() as pool:
            cost = self.measure(name, list(pool.map(self.replay, (a, b))))
        found = [
            (one["cause"], (one["a"] or one["b"])["op"], one["step"], one["rank"]) for one in cost.report["findings"]
        ]
        if not found or (origin and found != [("operator", "aten::silu", *origin)]):
            self.misses.append(f"{name}: the fault was not placed: {found[:3]}")
        return cost

    def compare_job(self, name: str, job: str, size: int) -> Cost:
        runs = [self.folder / "runs" / f"{job}{size}{side}" for side in "ab"]
        self._python(Path(__file__).with_name("analysis_jobs.py"), job, str(size), *runs)
        cost = self.measure(name, runs)
        causes = [one["cause"] for one in cost.report["findings"]]
        if causes[:1] != ["argument"]:
            self.misses.append(f"{name}: the fault was not placed: {causes[:3]}")
        return cost

    def measure(self, name: str, runs: list[Path], words: str = "diff") -> Cost:
        """It also checks the memory."""
        costs = [measure_command(*runs, words=words)]
        while len(costs) < self.rounds and sum(cost.seconds for cost in costs) < 2:
            costs.append(measure_command(*runs, words=words))
        cost = sorted(costs, key=lambda cost: cost.cpu_seconds)[(len(costs) - 1) // 2]
        cost = replace(cost, records=sum(self.records.get(run, 0) for run in runs))
        self.limit(f"{name}, {cost.ops:,} ops", cost.megabytes, "MB", most=MOST_MEGABYTES)
        self.rows.append(
            {
                "runs": name,
                "ops": f"{cost.ops:,}",
                "records": f"{cost.records:,}" if cost.records else "",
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
        print(f"{name}: {cost.ops / cost.seconds / 1e6:.3g} million ops a second of wall time")

    def check_growth(self, name: str, small: Cost, large: Cost, of: str = "ops") -> None:
        """The two take turns, for as long as that is quick."""
        pairs = [(large, small)]
        while len(pairs) < self.rounds and len(pairs) * large.seconds < 20:
            pairs.append((measure_command(*large.runs), measure_command(*small.runs)))
        ratios = sorted(a.cpu_seconds / b.cpu_seconds for a, b in pairs)
        self.limit(f"{name}, 10 times the {of}", statistics.median(ratios), "times the time", most=MOST_GROWTH)
        # What the kernel takes to supply fresh pages varies severalfold from run to run in a virtual machine.
        in_user_mode = statistics.median(a.user_seconds / b.user_seconds for a, b in pairs)
        kernel = sorted(a.kernel_seconds for a, _ in pairs)
        print(
            f"{name}: {ratios[0]:.3g} to {ratios[-1]:.3g} times, and {in_user_mode:.3g} in user mode; "
            f"the kernel takes {kernel[0]:.2f} to {kernel[-1]:.2f} s of the larger"
        )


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
        bench.check_growth(name, costs[0], costs[1])

    long = "--one-step --steps {n}"
    compare("one long step", 46, long, f"{long} --fault 0", (0, 0))
    compare("one long step, unrelated", 46, long, f"{long} --unrelated", None)
    compare("identical ops", 50_000, "--steps 1 --repeat {n}", "--steps 1 --repeat {more} --fault 0", None)
    compare("unrelated steps", 50, "--steps {n}", "--steps {n} --unrelated", None)


def _real_jobs(bench: Bench) -> None:
    for name, job, size, of in (
        ("an optimizer written by hand", "by_hand", 81, "ops"),
        ("a generation loop", "generation", 250, "ops"),
        ("DDP with foreach AdamW", "parameters", 400, "parameters"),
    ):
        small, large = (bench.compare_job(name, job, each) for each in (size, 10 * size))
        bench.check_growth(name, small, large, of)


def _other_analyses(bench: Bench) -> None:
    """Each loads a step of every rank."""
    sound = f"--ranks {WIDE} --steps 2"
    for name, words, runs in (
        ("races", "races", [f"{sound} --nan --visible-waits"]),
        ("show --nan", "show --nan", [f"{sound} --nan --visible-waits"]),
        ("light runs", "diff", [f"{sound} --light", f"{sound} --light --fault 0"]),
        ("layouts", "diff --boundaries", [sound, f"{sound} --fault 0"]),
    ):
        cost = bench.measure(f"{name}, {WIDE} ranks", [bench.replay(run) for run in runs], words)
        if cost.report["verdict"] == "inconclusive":
            bench.misses.append(f"{name}: the verdict is inconclusive")


PARTS = {"steps": _many_steps, "ranks": _many_ranks, "growth": _one_step, "jobs": _real_jobs, "others": _other_analyses}


def run(rounds: int, only: str | None = None) -> list[str]:
    """Prints the figures, and returns the limits that they miss."""
    print("\nAn op is one that computes, in either run; records also count views, allocations and marks.")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), rounds)
        for name, part in PARTS.items():
            if only in (None, name):
                part(bench)
                bench.clear()
    print_table(f"firstdiff on {os.cpu_count()} cores, with at most {OPEN_FILES} open files", bench.rows)
    return bench.misses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part")
    sys.exit("\n".join(f"missed: {miss}" for miss in run(5, parser.parse_args().only)) or 0)
