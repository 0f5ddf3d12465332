"""Times rivals in turns, so that whatever else the machine is doing slows them alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence


def cpu_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """For one call, over all threads, and with the kernel's share."""
    start = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - start) / repeats


def take_turns(rivals: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each rival returns its own time. The first round only warms up, and each round starts with another rival."""
    names = list(rivals)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(rivals[name]())
    return {name: taken[1:] for name, taken in times.items()}


def median_ratio(times: Sequence[float], baseline: Sequence[float]) -> float:
    return statistics.median(taken / base for taken, base in zip(times, baseline, strict=True))


def print_table(title: str, rows: Sequence[Mapping[str, str]]) -> None:
    widths = {column: max(len(column), *(len(row[column]) for row in rows)) for column in rows[0]}
    print(f"\n{title}")
    for row in ({column: column for column in widths}, *rows):
        print("  ".join(row[column].rjust(width) for column, width in widths.items()), flush=True)
