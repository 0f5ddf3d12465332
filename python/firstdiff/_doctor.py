"""The checks of `firstdiff doctor` that run inside the Python under examination.

It is run as a script, since firstdiff need not be installed in that Python. It writes to the file that it is given
a state, a subject and a detail for each check, each ended by a NUL.
"""

import sys

# A script's folder leads the path, where the package's modules would hide others of the same name.
if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]

import importlib.util
import os
import platform
import shlex
import warnings
from collections.abc import Iterator
from pathlib import Path

Result = tuple[str, str, str]


def _import_own_package() -> None:
    """Its parent cannot go on the path: that may be another environment's site-packages, with another torch."""
    spec = importlib.util.spec_from_file_location("firstdiff", Path(__file__).with_name("__init__.py"))
    if spec is None or spec.loader is None:
        raise ImportError("firstdiff's package is incomplete; install it again")
    sys.modules["firstdiff"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["firstdiff"])


def _check_torch() -> Result:
    install = f"{shlex.quote(sys.executable)} -m pip install"
    if importlib.util.find_spec("torch") is None:
        return "FAIL", "torch", f"not installed; run `{install} torch`, or choose another Python with --python"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import torch
    except Exception as error:
        return "FAIL", "torch", f"cannot be imported: {error}\nrun `{install} --force-reinstall torch`"
    return "ok", "torch", torch.__version__


def _check_gpu() -> Iterator[Result]:
    import torch

    import firstdiff

    if torch.version.cuda and torch.cuda.is_available():
        try:
            firstdiff.fingerprint(torch.ones(1).cuda())
            yield "ok", "CUDA kernel", f"agrees with the CPU's, on {torch.cuda.get_device_name()}"
        except (firstdiff.Error, RuntimeError) as error:
            yield "FAIL", "CUDA kernel", str(error)


def _checks() -> Iterator[Result]:
    yield "ok", "python", f"{platform.python_version()} at {sys.executable}"
    torch_result = _check_torch()
    yield torch_result

    _import_own_package()
    from firstdiff._record import build

    subject = "C++ compiler"
    try:
        yield "ok", subject, shlex.join(build.find_compiler())
        subject = "hook"
        if torch_result[0] == "ok":
            yield "ok", subject, f"built, at {build.build_hook()}"
    except build.BuildError as error:
        yield "FAIL", subject, str(error)
    if torch_result[0] == "ok":
        yield from _check_gpu()


def main() -> None:
    # Unbuffered, so that the earlier results survive a crash in torch.
    with open(sys.argv[1], "xb", buffering=0) as results:
        for result in _checks():
            results.write(b"".join(os.fsencode(part).replace(b"\0", b" ") + b"\0" for part in result))


if __name__ == "__main__":
    main()
