"""How long `firstdiff doctor` takes while the hook is not built yet. This is wall time, on all cores."""

import os
import resource
import subprocess
import sys
import tempfile
import time

from timing import print_table

from firstdiff._library import PACKAGE

MOST_SECONDS = 15


def _doctor(cache: str) -> tuple[float, float]:
    """Wall time and CPU time."""
    command = [str(PACKAGE / "bin" / "firstdiff"), "doctor", "--python", sys.executable]
    cpu_before, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    subprocess.run(command, env={**os.environ, "FIRSTDIFF_CACHE": cache}, capture_output=True, check=True)
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before


def run(_rounds: int) -> list[str]:
    """Prints the figures, and returns the limits that they miss."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    try:
        with tempfile.TemporaryDirectory() as cache:
            first, later = _doctor(cache), _doctor(cache)
    finally:
        os.sched_setaffinity(0, cores)
    rows = [
        {
            "doctor": name,
            "wall time": f"{wall:.1f} s",
            "CPU time": f"{cpu:.1f} s",
            "over later": f"{wall / later[0]:.1f}x",
        }
        for name, (wall, cpu) in (("first", first), ("later", later))
    ]
    print_table(f"The first use; the limit is {MOST_SECONDS} s", rows)
    return [f"the first doctor takes {first[0]:.0f} s; the limit is {MOST_SECONDS}"] if first[0] > MOST_SECONDS else []
