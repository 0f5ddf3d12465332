"""`make gpu-check`: the checks of the GPU path, with the Python and the torch that run this. It downloads nothing.

Time on a GPU is short. So what needs one comes first, nothing stops at a failure, each check has a time limit, and the
benchmark's time is set aside. A failed kernel spoils its process, so the tests that follow a failure get a new one.
"""

import argparse
import collections
import contextlib
import ctypes
import json
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PROGRAMS = [path.stem for path in sorted(HERE.glob("test_*.c"))]
# The quick and basic ones first, and Inductor's and Megatron's last.
GPU_TESTS = [
    HERE / f"test_on_gpu{part}.py"
    for part in ("", "_nccl", "_training", "_tokens", "_extensions", "_graphs", "_megatron", "_benchmark")
]
BENCHMARK_SHARE = 0.2
NO_TIME = "NOT RUN: out of time"
TIMED_OUT = "TIMED OUT"


class Row(NamedTuple):
    name: str
    outcome: str
    seconds: float = 0.0

    @property
    def is_fine(self):
        return self.outcome.startswith(("passed", "skipped"))


def kill(process):
    """With the ranks and workers that it has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Checks:
    def __init__(self, env, deadline, limit):
        self.env, self.deadline, self.limit = env, deadline, limit
        self.rows = []

    def _start(self, command, variables=(), **options):
        words = [str(word) for word in command]
        env = {**self.env, **dict(variables)}
        return subprocess.Popen(words, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, start_new_session=True, **options)

    def _time_left(self):
        return max(self.deadline - time.monotonic(), 0)

    def run(self, name, command, limit=None):
        """Returns whether it passed. With no limit it may take the time that is left."""
        start, outcome = time.monotonic(), NO_TIME
        if seconds := self._time_left() if limit is None else limit:
            process = self._start(command)
            try:
                outcome = "FAILED" if process.wait(seconds) else "passed"
            except subprocess.TimeoutExpired:
                outcome = TIMED_OUT
            finally:
                kill(process)
        self.rows.append(Row(name, outcome, time.monotonic() - start))
        return outcome == "passed"

    def run_program(self, path):
        self.run(path.name, [path], min(self.limit, self._time_left()))

    def run_tests(self, files):
        done, left = [], [os.path.relpath(file, ROOT) for file in files]
        while left and self._time_left():
            count = len(done)
            left = self._run_until_failure(files, done)
            if len(done) == count:
                break
        self.rows += [Row(name, NO_TIME) for name in left]

    def _run_until_failure(self, files, done):
        """Adds to `done`, and returns the tests that are left."""
        reading, writing = os.pipe()
        variables = {
            "GPU_CHECK_PIPE": str(writing),
            "GPU_CHECK_DONE": json.dumps(done),
            "PYTHONPATH": os.pathsep.join(filter(None, [self.env.get("PYTHONPATH"), str(HERE)])),
        }
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-qx",
            "-rN",
            "--tb=short",
            "--show-capture=stderr",
            "-p",
            "progress",
        ]
        process = self._start([*command, *files], variables, pass_fds=[writing])
        os.close(writing)
        events = queue.SimpleQueue()
        threading.Thread(target=_read_events, args=(reading, events), daemon=True).start()
        threading.Thread(target=lambda: (process.wait(), events.put(["exited"])), daemon=True).start()
        left, running, start = [], "starting pytest", time.monotonic()
        try:
            while True:
                kind, *details = events.get(timeout=min(self.limit, self._time_left()))
                if kind == "collected":
                    left, running = details[0], None if details[0] else running
                elif kind == "started":
                    running, start = details[0], time.monotonic()
                elif kind == "ended":
                    self.rows.append(Row(*details, time.monotonic() - start))
                    done.append(running)
                    running = None
                elif kind == "closed":
                    break
                else:
                    # A forked worker may hold the pipe open.
                    kill(process)
            outcome = "FAILED: pytest ended"
        except queue.Empty:
            outcome = TIMED_OUT
        finally:
            kill(process)
        if running:
            self.rows.append(Row(running, outcome, time.monotonic() - start))
            done += [running] if running in left else []
        return [name for name in left if name not in done]


def _read_events(descriptor, events):
    with os.fdopen(descriptor) as lines:
        for line in lines:
            events.put(json.loads(line))
    events.put(["closed"])


def table(rows):
    """A file's tests that have passed, or were skipped for one reason, share a line."""
    groups = collections.defaultdict(list)
    for row in rows:
        name = row.name.removeprefix("tests/gpu/")
        groups[name.partition("::")[0] if row.is_fine or row.outcome == NO_TIME else name, row.outcome].append(row)
    lines = [("Check", "Count", "Seconds", "Outcome")]
    for (name, outcome), group in groups.items():
        lines.append((name, len(group), f"{sum(row.seconds for row in group):.0f}", outcome))
    width = max(len(line[0]) for line in lines)
    return "\n".join(f"{name:{width}}  {count:>5}  {seconds:>7}  {outcome}" for name, count, seconds, outcome in lines)


def zlib_options(folder):
    """A machine without zlib's headers also lacks the link `libz.so`, so the library is found by loading it."""
    header = next((path for path in (folder / "zlib.h", folder / "include" / "zlib.h") if path.exists()), None)
    if header is None:
        sys.exit(f"gpu-check: there is no zlib.h in {folder}; name a folder that holds zlib.h and zconf.h")
    with contextlib.suppress(OSError):
        ctypes.CDLL("libz.so.1")
    given = [path for place in (folder, folder / "lib") for path in sorted(place.glob("libz.so*"))]
    loaded = re.findall(r"/\S*/libz\.so\S*", Path("/proc/self/maps").read_text())
    libraries = [f"-DZLIB_LIBRARY={library}" for library in (*given, *loaded)]
    return [f"-DZLIB_INCLUDE_DIR={header.parent}", *libraries[:1]]


def gpu_name():
    """From another process, so that this one holds none of the GPU's memory."""
    ask = (
        "import torch; print(torch.cuda.get_device_name() if torch.version.cuda and torch.cuda.is_available() else '')"
    )
    return subprocess.run([sys.executable, "-c", ask], stdout=subprocess.PIPE, text=True, check=False).stdout.strip()


def build_targets(checks, options, targets, name):
    return checks.run(name, ["cmake", "--build", options.build, "--parallel", options.jobs, "--target", *targets])


def run_all(checks, options, has_gpu):
    zlib = zlib_options(options.zlib.resolve()) if options.zlib else []
    configure = ["cmake", "-S", ROOT, "-B", options.build, "--log-level=WARNING", "-DFIRSTDIFF_TESTS=ON", *zlib]
    if not shutil.which("cmake", path=checks.env["PATH"]):
        checks.rows.append(Row("the build", "FAILED: it needs cmake"))
        return
    if not checks.run("the configuration", configure):
        return
    if not build_targets(checks, options, ["firstdiff_command", "firstdiff_shared"], "the build"):
        return
    checks.run("firstdiff doctor", ["firstdiff", "doctor", "--python", sys.executable])
    benchmark_time = options.minutes * 60 * BENCHMARK_SHARE if has_gpu else 0
    checks.deadline -= benchmark_time
    checks.run_tests(GPU_TESTS)
    checks.deadline += benchmark_time
    if has_gpu:
        checks.run("the benchmark", [sys.executable, "-u", "bench/gpu.py"], benchmark_time)
    if build_targets(checks, options, PROGRAMS, "the build of the C tests"):
        for name in PROGRAMS:
            checks.run_program(options.build / "tests" / name)
    checks.run_tests([HERE / "test_toolkit.py"])
    if not has_gpu:
        # Each of these is a whole file of tests.
        checks.limit *= 4
        checks.run_tests([HERE / "test_on_double.py"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=lambda text: Path(text).resolve(), default=ROOT / "build" / "gpu-check")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--zlib", type=Path, help="a folder with zlib.h and zconf.h")
    parser.add_argument("--minutes", type=float, help="for everything; by default 9.5 with a GPU, and 60 without")
    parser.add_argument("--limit", type=float, default=90, help="seconds for each test")
    options = parser.parse_args()
    start, gpu = time.monotonic(), gpu_name()
    options.minutes = options.minutes or (9.5 if gpu else 60)
    path = os.pathsep.join([str(options.build), sysconfig.get_path("scripts"), os.environ["PATH"]])
    packages = os.pathsep.join(filter(None, [str(options.build / "python"), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PATH": path, "PYTHONPATH": packages, "MAKEFLAGS": "--no-print-directory"}
    checks = Checks(env, start + options.minutes * 60, options.limit)
    try:
        run_all(checks, options, bool(gpu))
    except KeyboardInterrupt:
        checks.rows.append(Row("the rest", "NOT RUN: interrupted"))
    bad = sum(not row.is_fine for row in checks.rows)
    ran = f"the checks on {gpu}" if gpu else "only the checks that need no GPU, since this torch sees none"
    print(f"\n{table(checks.rows)}\n\ngpu-check: ran {ran}; {f'{bad} did NOT pass' if bad else 'all passed'}")
    return 1 if bad else 0


if __name__ == "__main__":
    sys.exit(main())
