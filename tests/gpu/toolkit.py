"""Finds the parts of CUDA that this machine has: a toolkit's, or those of NVIDIA's wheels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import ROOT

HOME = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=HOME / "bin")
C_COMPILER = [os.environ.get("CC", "cc"), "-std=c11", "-D_GNU_SOURCE", f"-I{ROOT}/src", f"-I{ROOT}/include"]


def find(pattern):
    """The first file of CUDA's that matches, such as "include/cuda.h"; or None."""
    toolkits = [Path(NVCC).resolve().parents[1], HOME] if NVCC else [HOME]
    wheels = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*"))]
    return next((path for home in toolkits + wheels for path in sorted(home.glob(pattern))), None)


def can_use_doubles():
    """Whether this PyTorch is one that they can serve, and their headers are here."""
    import torch

    is_served = (torch.version.cuda or "").startswith("13.") and not torch.cuda.is_available()
    return bool(is_served and find("include/crt") and find("include/nccl.h"))


def build_doubles(folder):
    """Those of the driver, the runtime and NCCL. Returns the environment that puts them in place."""
    library = folder / "libcuda.so.1"
    names = ("runtime_double", "nccl_double", "double/driver", "double/kernel")
    sources = [ROOT / "tests" / "gpu" / f"{name}.c" for name in names]
    flags = ["-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{ROOT}/tests", *include_flags()]
    subprocess.run([*C_COMPILER, *flags, *sources, "-lm", "-o", library], check=True)
    # What is tuned on a double must not reach the user's caches.
    caches = {"TORCHINDUCTOR_CACHE_DIR": folder / "inductor", "TRITON_CACHE_DIR": folder / "triton"}
    return {"LD_PRELOAD": library, "TRITON_LIBCUDA_PATH": folder, **caches}


def include_flags():
    headers = (find("include/cuda.h"), find("include/nvrtc.h"), find("include/nccl.h"))
    return [word for header in headers if header for word in ("-isystem", str(header.parent))]
