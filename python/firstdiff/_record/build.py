"""Compiles the hook against the PyTorch of this process, whose callbacks have no stable ABI."""

import contextlib
import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from .._library import LIBRARY, PACKAGE

OLDEST_TORCH = (2, 8)
_SOURCES = PACKAGE / "hook"
_HEADERS = PACKAGE / "include"
# Little of their code runs for each op. They are compiled beside the rest and not optimised, which halves the wait.
_RARELY_RUN = (
    "arguments",
    "audit",
    "collectives",
    "determinism",
    "exposure",
    "graphs",
    "kernels",
    "light",
    "repeats",
    "rules",
)
# These leave out the declarations of some 3,000 operators.
_SLIM_HEADERS = ["-DAT_PER_OPERATOR_HEADERS", f"-I{_SOURCES / 'slim'}"]
# g++ then collects no garbage below 1 GB, which saves a tenth of its time. clang ignores it.
_NO_COLLECTION = "--param=ggc-min-heapsize=1048576"
_KNOWN_FRAME_LAYOUTS = ((3, 10), (3, 11), (3, 12), (3, 13))
_INSTALL_COMPILER = "install one (apt install g++, dnf install gcc-c++ or conda install cxx-compiler)"


class BuildError(Exception):
    """The message names the cause and the remedy."""


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    if chosen and not shutil.which(chosen[0]):
        raise BuildError(f"CXX names the C++ compiler {chosen[0]}, which is not found; correct or unset CXX")
    found = chosen or [path for name in ("c++", "g++", "clang++") if (path := shutil.which(name))][:1]
    if not found:
        raise BuildError(f"recording needs a C++ compiler once, and none is on PATH; {_INSTALL_COMPILER}, or set CXX")
    return found


def _torch_folder() -> Path:
    import torch

    return Path(torch.__file__).parent


def _torch_release() -> tuple[int, int]:
    import torch

    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def _standard() -> tuple[int, int]:
    """The C++ that this PyTorch's headers need, and the first g++ that builds them."""
    return (20, 11) if _torch_release() >= (2, 11) else (17, 9)


def _can_read_frames() -> bool:
    return (
        sys.implementation.name == "cpython"
        and sys.version_info[:2] in _KNOWN_FRAME_LAYOUTS
        and not sysconfig.get_config_var("Py_GIL_DISABLED")
        and not os.environ.get("FIRSTDIFF_PORTABLE_STACKS")
        and Path(sysconfig.get_path("include"), "internal", "pycore_code.h").exists()
    )


def _chosen_sources() -> list[Path]:
    import torch

    unused = {"python_stack_portable.c" if _can_read_frames() else "python_stack_direct.c"}
    if not torch.distributed.is_available():
        unused.add("collectives.cpp")
    return sorted(path for path in _SOURCES.iterdir() if path.suffix in (".c", ".cpp") and path.name not in unused)


def compile_flags(source: Path) -> list[str]:
    import torch

    # The layout of PyTorch's classes depends on NDEBUG.
    flags = ["-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", f"-I{_HEADERS}"]
    if source.suffix == ".c":
        return [*flags, "-x", "c", "-isystem", sysconfig.get_path("include")]
    return [
        *flags,
        f"-std=c++{_standard()[0]}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        "-isystem",
        str(_torch_folder() / "include"),
        *(["-DFIRSTDIFF_DISTRIBUTED"] if torch.distributed.is_available() else []),
    ]


def _inputs() -> list[Path]:
    """The hook's files, and the public headers that they reach."""
    found = sorted(path for path in _SOURCES.rglob("*") if path.is_file())
    for path in found:
        names = re.findall(r'#include "(firstdiff/.+)"', path.read_text(encoding="utf-8"))
        found += [_HEADERS / name for name in names if _HEADERS / name not in found]
    return found


def _build_key(sources: list[Path]) -> str:
    import torch

    identity = (torch.__version__, torch.version.git_version, sys.version, os.uname().machine)
    digest = hashlib.sha256(repr((identity, [source.name for source in sources])).encode())
    for path in (*_inputs(), Path(__file__)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:24]


def _cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    chosen = os.environ.get("FIRSTDIFF_CACHE")
    usual = Path(chosen or Path(home, "firstdiff"))
    try:
        usual.mkdir(parents=True, exist_ok=True)
        if chosen or os.access(usual, os.W_OK):
            return usual
    except OSError:
        if chosen:
            raise
    # Containers often have no home. We load code from this folder, so it must be this user's alone.
    spare = Path(tempfile.gettempdir(), f"firstdiff-cache-{os.getuid()}")
    spare.mkdir(mode=0o700, exist_ok=True)
    status = spare.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"others may write to {spare}")
    return spare


def _run(commands: list[list[str]], log: Path) -> None:
    """All at once."""
    with contextlib.ExitStack() as stack:
        started = []
        for command in commands:
            output = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace", dir=log.parent))
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            stack.enter_context(process)
            stack.callback(process.kill)
            started.append((command, process, output))
        statuses = [process.wait() for _, process, _ in started]
        for status, (command, _, output) in zip(statuses, started, strict=True):
            if status:
                output.seek(0)
                raise _failure(command, status, output.read(), log)


def _failure(command: list[str], status: int, output: str, log: Path) -> BuildError:
    log.write_text(f"{shlex.join(command)}\n{output}", encoding="utf-8")
    errors = [line for line in output.splitlines() if "error" in line]
    standard, release = _standard()
    return BuildError(
        f"the C++ compiler could not build the hook ({errors[0][-200:] if errors else f'exit {status}'}); "
        f"its output is in {log}. Set CXX to a compiler that has C++{standard}, such as g++ {release} or later"
    )


def _compile(sources: list[Path], target: Path) -> None:
    compiler = find_compiler()
    log = target.with_suffix(".log")
    print("firstdiff: building the hook for this PyTorch; this happens once", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        # Few units, since half of the time goes on reading PyTorch's headers. Of an inline function that two of them
        # hold the linker keeps the first copy, so the optimised one leads.
        often, rarely, stacks = (Path(scratch, name) for name in ("often.cpp", "rarely.cpp", "stacks.c"))
        for path in sources:
            unit = stacks if path.suffix == ".c" else rarely if path.stem in _RARELY_RUN else often
            with unit.open("a") as lines:
                print(f'#include "{path.name}"', file=lines)
        objects = [f"{unit}.o" for unit in (often, rarely, stacks)]
        commands = [
            [*compiler, *compile_flags(unit), *level, "-iquote", str(_SOURCES), "-c", str(unit), "-o", f"{unit}.o"]
            for unit, level in ((often, [_NO_COLLECTION]), (rarely, [_NO_COLLECTION, "-O0"]), (stacks, []))
        ]
        try:
            _run([[*command, *_SLIM_HEADERS] for command in commands], log)
        except BuildError:
            _run(commands, log)
        # No run path: these libraries are loaded before the hook is, so one build serves every copy of them.
        libraries = [f"-L{_torch_folder() / 'lib'}", "-ltorch_cpu", "-lc10", f"-L{LIBRARY.parent}", "-lfirstdiff"]
        _run([[*compiler, "-shared", *objects, *libraries, "-ldl", "-pthread", "-o", f"{scratch}/hook.so"]], log)
        os.replace(f"{scratch}/hook.so", target)


def build_hook() -> Path:
    """The hook for this Python and PyTorch, from the cache if it is there."""
    import torch

    if _torch_release() < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise BuildError(f"recording needs PyTorch {oldest} or later, and this is {torch.__version__}; upgrade it")
    sources = _chosen_sources()
    try:
        target = _cache_folder() / f"hook-{_build_key(sources)}.so"
        if not target.exists():
            with target.with_suffix(".lock").open("w") as lock:
                # Without locks, as on some network file systems, each rank builds its own copy.
                with contextlib.suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if not target.exists():
                    _compile(sources, target)
    except OSError as error:
        raise BuildError(
            f"cannot build the hook: {error}; set FIRSTDIFF_CACHE to a folder that you may write"
        ) from None
    return target
