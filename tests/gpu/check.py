"""`make gpu-check`: the checks of the GPU path, with the Python and the torch that run this. It downloads nothing."""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
PROGRAMS = [path.stem for path in sorted(Path(__file__).parent.glob("test_*.c"))]


def succeeds(*command, env):
    return subprocess.run([str(word) for word in command], cwd=ROOT, env=env, check=False).returncode == 0


def first_failure(build, jobs, has_gpu):
    path = os.pathsep.join([str(build), sysconfig.get_path("scripts"), os.environ["PATH"]])
    packages = os.pathsep.join(filter(None, [str(build / "python"), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PATH": path, "PYTHONPATH": packages}
    if not shutil.which("cmake", path=path):
        return "the build, which needs cmake"
    targets = ["firstdiff_command", "firstdiff_shared", *PROGRAMS]
    steps = {
        "the configuration": ["cmake", "-S", ROOT, "-B", build, "--log-level=WARNING", "-DFIRSTDIFF_TESTS=ON"],
        "the build": ["cmake", "--build", build, "--parallel", jobs, "--target", *targets],
        **{name: [build / "tests" / name] for name in PROGRAMS},
        "the tests in Python": [sys.executable, "-m", "pytest", "-q", "tests/gpu"],
        **({"the benchmark": [sys.executable, "bench/gpu.py"]} if has_gpu else {}),
    }
    return next((name for name, command in steps.items() if not succeeds(*command, env=env)), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    has_gpu = bool(torch.version.cuda) and torch.cuda.is_available()
    failure = first_failure(options.build.resolve(), options.jobs, has_gpu)
    ran = (
        f"the checks that need no GPU, and the real ones on {torch.cuda.get_device_name()}"
        if has_gpu
        else f"only the checks that need no GPU, since torch {torch.__version__} sees none"
    )
    print(f"gpu-check: FAILED in {failure}, while running {ran}" if failure else f"gpu-check: passed {ran}")
    return 1 if failure else 0


if __name__ == "__main__":
    sys.exit(main())
