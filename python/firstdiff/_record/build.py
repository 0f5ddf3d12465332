"""Compiles the hook against the PyTorch of this process, whose callbacks have no stable ABI."""

import contextlib
import fcntl
import hashlib
import os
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
    flags = ["-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", f"-I{PACKAGE / 'include'}"]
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


def _build_key(sources: list[Path]) -> str:
    import torch

    identity = (torch.__version__, torch.version.git_version, sys.version, os.uname().machine)
    digest = hashlib.sha256(repr((identity, [source.name for source in sources])).encode())
    for path in sorted([*_SOURCES.iterdir(), *(PACKAGE / "include" / "firstdiff").iterdir(), Path(__file__)]):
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


def _run(command: list[str], log: Path) -> None:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        log.write_text(f"{shlex.join(command)}\n{done.stdout}{done.stderr}", encoding="utf-8")
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        standard, release = _standard()
        raise BuildError(
            f"the C++ compiler could not build the hook ({errors[0][-200:] if errors else f'exit {done.returncode}'}); "
            f"its output is in {log}. Set CXX to a compiler that has C++{standard}, such as g++ {release} or later"
        )


def _compile(sources: list[Path], target: Path) -> None:
    compiler = find_compiler()
    log = target.with_suffix(".log")
    print("firstdiff: building the hook for this PyTorch; this happens once", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        objects = [f"{scratch}/hook.cpp.o", f"{scratch}/hook.c.o"]
        for output in map(Path, objects):
            # One unit for each language, since nearly all the time goes on reading PyTorch's headers.
            unit = output.with_suffix("")
            unit.write_text("".join(f'#include "{path.name}"\n' for path in sources if path.suffix == unit.suffix))
            _run([*compiler, *compile_flags(unit), "-iquote", str(_SOURCES), "-c", str(unit), "-o", str(output)], log)
        # No run path: these libraries are loaded before the hook is, so one build serves every copy of them.
        libraries = [f"-L{_torch_folder() / 'lib'}", "-ltorch_cpu", "-lc10", f"-L{LIBRARY.parent}", "-lfirstdiff"]
        _run([*compiler, "-shared", *objects, *libraries, "-ldl", "-pthread", "-o", f"{scratch}/hook.so"], log)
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
