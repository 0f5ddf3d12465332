"""Plants seeded faults in a small transformer, and counts those placed exactly. See docs/reference/benchmarks.md."""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

RANKS = {"single": 1, "ddp": 2, "fsdp2": 2}
TARGET = 0.99


def launcher(ranks: int) -> list[str]:
    if ranks == 1:
        return [sys.executable]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    return [sys.executable, "-m", "torch.distributed.run", *options.split()]


def run_trials(setup: str, folder: Path, options: argparse.Namespace) -> list[dict[str, Any]]:
    numbers = [str(number) for number in (options.faults, options.pairs, options.seed)]
    command = [*launcher(RANKS[setup]), "-m", "faults.trials", setup, str(folder / setup), *numbers]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"the {setup} trials failed:\n{done.stderr}")
    return [{"setup": setup, **json.loads(line)} for line in done.stdout.splitlines() if line.startswith("{")]


def row(title: str, trials: list[dict[str, Any]]) -> str:
    reached = [trial for trial in trials if trial["reached"]]
    placed = sum(not trial["mistake"] for trial in reached)
    return f"{title:24}{len(trials):8}{len(reached):9}{placed:8}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setup", choices=RANKS, action="append", help="run only this setup")
    parser.add_argument("--faults", type=int, default=180, help="faults for each setup (default: 180)")
    parser.add_argument("--pairs", type=int, default=34, help="fault-free pairs for each setup (default: 34)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="firstdiff-faults-"))
    trials = [trial for setup in options.setup or RANKS for trial in run_trials(setup, folder, options)]
    faults = [trial for trial in trials if trial["kind"]]
    print(f"{'':24}{'faults':>8}{'reached':>9}{'placed':>8}")
    for key in ("setup", "kind"):
        for title in dict.fromkeys(trial[key] for trial in faults):
            print(row(title, [trial for trial in faults if trial[key] == title]))
    print(row("all", faults))
    reached = [trial for trial in faults if trial["reached"]]
    harmless = [trial for trial in trials if not (trial["kind"] and trial["reached"])]
    alarms = sum(bool(trial["mistake"]) for trial in harmless)
    pairs = len(trials) - len(faults)
    print(
        f"false alarms: {alarms}, in {pairs} fault-free pairs and {len(harmless) - pairs} faults that reached nothing"
    )
    mistakes = [trial["mistake"] for trial in trials if trial["mistake"]]
    for mistake in mistakes:
        print(f"mistake: {mistake}", file=sys.stderr)
    if not mistakes:
        shutil.rmtree(folder)
    return int(alarms > 0 or sum(not trial["mistake"] for trial in reached) < TARGET * len(reached))


if __name__ == "__main__":
    sys.exit(main())
