"""Runs clang-tidy over all C and C++, each file with the flags that it needs. `make lint` calls it.

CMake's list of commands is not enough: it lacks the hook, which is compiled inside the job, and other CPUs' kernels.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from firstdiff._record import build as hook_build

ROOT = Path(__file__).resolve().parent.parent
HOOK = ROOT / "python" / "firstdiff" / "hook"
C_FLAGS = ["-std=c11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Wshadow", f"-I{ROOT}/src", f"-I{ROOT}/include"]
# The analyzer looks into included sources only from a file whose name starts like this.
HOOK_UNIT = "UnifiedSource-hook.cpp"
ARM = "aarch64-linux-gnu"
CUDA_HEADERS = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")


def arguments_for(source: Path, build: Path, built: set[Path]) -> list[str] | None:
    """None if the file is for another machine, whose headers are not installed."""
    if source in built:
        return ["-p", str(build)]
    if source.is_relative_to(HOOK) or source.name == HOOK_UNIT:
        return ["--", *hook_build.compile_flags(source), "-Wall", "-Wextra"]
    if "#include <ATen/cuda/" in source.read_text():
        return None
    if header := re.search(r"#include <((?:cuda|nccl)\w*\.h)>", source.read_text()):
        return ["--", *C_FLAGS, "-isystem", str(CUDA_HEADERS)] if (CUDA_HEADERS / header[1]).exists() else None
    if not source.is_relative_to(ROOT / "src"):
        return ["--", *C_FLAGS, f"-I{ROOT}/tests", '-DFD_TEST_DATA="."']
    if source.stem.startswith("neon") and shutil.which(f"{ARM}-gcc"):
        return ["--", *C_FLAGS, f"--target={ARM}"]
    return None


def passes(source: Path, arguments: list[str] | None) -> bool:
    if arguments is None:
        print(f"skipped {source.relative_to(ROOT)}, which is for another machine")
        return True
    tidy = Path(sys.executable).with_name("clang-tidy")
    command = [str(tidy), "--quiet", f"--config-file={ROOT / '.clang-tidy'}", str(source), *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if done.returncode:
        print(done.stdout, end="", flush=True)
    return done.returncode == 0


def all_sources(build: Path) -> list[Path]:
    """The hook's C++ as one unit, the way it is built, since nearly all its time goes on PyTorch's headers."""
    folders = ("python", "src", "tests", "examples", "bench")
    sources = [path for kind in ("*.cpp", "*.c") for folder in folders for path in sorted((ROOT / folder).rglob(kind))]
    parts = [path for path in sources if path.parent == HOOK and path.suffix == ".cpp"]
    unit = build.resolve() / HOOK_UNIT
    unit.write_text("".join(f'#include "{path}" // NOLINT(bugprone-suspicious-include)\n' for path in parts))
    return [unit, *(path for path in sources if path not in parts)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", type=Path, help="by default, all")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="a folder that CMake has configured")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    sources = [source.resolve() for source in options.sources] or all_sources(options.build)
    commands = json.loads((options.build / "compile_commands.json").read_text())
    built = {Path(command["file"]).resolve() for command in commands}
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(passes, sources, [arguments_for(source, options.build, built) for source in sources]))
    print(f"clang-tidy: {results.count(False)} of {len(results)} files have findings")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
